#include "core/formats/families/family.h"

#include "core/fields.h"
#include "tests/support/files.h"
#include "tests/support/tiny_model.h"

namespace conclave {
namespace {

using testing::ElementsAre;

std::string_view exported_as(const Config& config) {
  return family_for(config, ExportFormat::hugging_face).model_type;
}

TEST(Family, IsChosenByEffectAndNotBySpelling) {
  Config config = tiny_config(true);
  config.moe.num_groups = config.moe.top_groups = 5;
  config.moe.capacity_factor = 1;
  config.moe.balance_counts = BalanceCounts::previous_step;
  EXPECT_EQ(exported_as(config), "qwen3_moe");
  config.moe.top_groups = 4;
  EXPECT_EQ(exported_as(config), "conclave");
  EXPECT_EQ(exported_as(tiny_config(false)), "conclave");
}

// This covers keys that are added later, too.
TEST(Family, OursKeepsEveryKeyThatAffectsInference) {
  Config config = tiny_config(true);
  for_each_field(config, [&]<class Field>(const char* key, Field& field, const auto&...) {
    if constexpr (std::is_arithmetic_v<Field> || std::is_enum_v<Field>) {
      if (role_of(key) != KeyRole::inference) return;
      const Field before = field;
      field = static_cast<Field>(before == Field{} ? 1 : 0);
      if constexpr (sizeof(Field) == 8) field = before + 2;
      EXPECT_EQ(lost_setting(conclave_family(), config), "") << key;
      field = before;
    }
  });
}

TEST(Family, NamesASettingThatItsFileWouldLose) {
  Family forgetful = qwen3_moe_family();
  forgetful.write_config = [](const Config& config) {
    Json fields = qwen3_moe_family().write_config(config);
    fields.erase("tie_word_embeddings");
    return fields;
  };
  EXPECT_EQ(lost_setting(forgetful, tiny_config(true)), "model.tie_embeddings is true");
  Config config = tiny_config(true);
  config.moe.scoring = Scoring::sigmoid;
  EXPECT_THAT([&] { family_for(config, ExportFormat::gguf); },
              rejected_with("moe.scoring is sigmoid", "qwen3moe"));
}

TEST(ForeignTensors, TakeTheirShapesAndSlicesFromTheSpec) {
  const ModelSpec spec(tiny_config(true));
  const auto tensors = list_foreign_tensors(spec, qwen3_moe_family().gguf.names);
  const auto up = std::ranges::find(tensors, "blk.1.ffn_up_exps.weight",
                                    [](const ForeignTensor& tensor) { return tensor.stored.name; });
  ASSERT_NE(up, tensors.end());
  EXPECT_EQ(up->parameter->name, "layers.1.moe.experts.up");
  EXPECT_THAT(up->stored.shape, ElementsAre(5, 16, 24));
  ASSERT_EQ(up->runs.size(), 5U);
  EXPECT_EQ(up->runs[2].start, (2 * 32 + 16) * 24);
}

TEST(ForeignTensors, RefuseAnyRowThatIsMisspeltOrRepeated) {
  Config config = steered_config();
  config.model.positions = Positions::learned;
  config.model.qkv_bias = true;
  config.model.tie_embeddings = false;
  const ModelSpec spec(config);
  const TensorNames right = conclave_family().hugging_face[0];
  EXPECT_NO_THROW(list_foreign_tensors(spec, right));
  for (size_t i = 0; i < right.rows.size(); ++i) {
    const std::string parameter = fill_in(right.rows[i].parameter, 0, 0);
    if (std::ranges::count(spec.parameters, parameter, &ParameterInfo::name) == 0) continue;
    std::vector wrong(3, right);
    wrong[0].rows[i].parameter = "misspelt";
    wrong[1].rows[i].part = "misspelt";
    wrong[2].rows.push_back(right.rows[i]);
    for (const TensorNames& names : wrong) {
      EXPECT_THAT([&] { list_foreign_tensors(spec, names); },
                  testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(parameter)));
    }
  }
}

}  // namespace
}  // namespace conclave
