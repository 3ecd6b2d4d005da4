#include "core/model/spec.h"

#include <gmock/gmock.h>

#include "tests/support/tiny_model.h"

namespace conclave {
namespace {

TEST(ModelSpec, DefaultHasThePublishedSize) {
  const ParameterCounts counts = ModelSpec(Config{}).counts();
  EXPECT_EQ(counts.total, 158'604'800);
  EXPECT_EQ(counts.active, 83'107'328);
}

// Each layer states its FLOPs and its parameters separately, and the two must agree.
TEST(ModelSpec, FlopsAreSixForEachWeightThatATokenMeets) {
  for (const Config& config : {tiny_config(false), tiny_config(true), steered_config()}) {
    const ModelSpec spec(config);
    const ModelConfig& model = config.model;
    int64_t weights = model.vocab_size * model.emb_dim;
    for (const ParameterInfo& info : spec.parameters) {
      if (!info.name.starts_with("layers.") || info.kind == ParameterKind::vector) continue;
      const bool is_routed = info.kind == ParameterKind::expert;
      weights += is_routed ? info.size() / config.moe.num_experts * config.moe.top_k : info.size();
    }
    const int64_t keys_and_values =
        model.num_layers * model.num_heads * model.head_dim * model.context_length;
    EXPECT_EQ(spec.flops_per_token().total(), 6 * (weights + keys_and_values));
  }
}

TEST(ModelSpec, AWindowSavesTheFlopsOfTheKeysThatItHides) {
  Config config = tiny_config(true);
  config.model.context_length = 1000;
  const int64_t full = ModelSpec(config).flops_per_token().attention;
  config.model.sliding_window = 100;
  config.model.full_attention_layers = {0};
  // A token meets 95 keys on average, and not 500. Each has 4 heads of 8, and a value.
  EXPECT_EQ(full - ModelSpec(config).flops_per_token().attention, 6 * (500 - 95) * 4 * 8 * 2);
}

}  // namespace
}  // namespace conclave
