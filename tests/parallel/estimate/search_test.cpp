#include "parallel/estimate/search.h"

#include "tests/support/files.h"
#include "tests/support/tiny_model.h"

namespace conclave {
namespace {

using testing::ElementsAre;

Config deep_config(int64_t layers, int64_t vocab_size) {
  Config config = tiny_config(false);
  config.model.num_layers = layers;
  config.model.vocab_size = vocab_size;
  config.train.batch_size = 1 << 16;
  return config;
}

std::vector<int64_t> layers_by_stage(const Config& config, int64_t stages) {
  std::vector<int64_t> counts;
  for (const ModelPart& part : split_into_stages(config, Workload(config, false), stages)) {
    counts.push_back(part.end_layer - part.first_layer);
  }
  return counts;
}

TEST(Stages, AreSplitByCostWithTheHeadCountedIn) {
  EXPECT_THAT(layers_by_stage(deep_config(8, 2), 4), ElementsAre(2, 2, 2, 2));
  EXPECT_THAT(layers_by_stage(deep_config(8, 2), 8), ElementsAre(1, 1, 1, 1, 1, 1, 1, 1));
  // A block multiplies about as many weights as a head for 160 tokens.
  EXPECT_THAT(layers_by_stage(deep_config(8, 2 * 160), 2), ElementsAre(5, 3));
  // A large head is shared, unless a teacher's results are needed with it.
  Config large = deep_config(8, 100'000);
  EXPECT_THAT(layers_by_stage(large, 2), ElementsAre(4, 4));
  large.train.objective = ObjectiveChoice::distill;
  EXPECT_THAT(layers_by_stage(large, 2), ElementsAre(8, 0));
  Config config = deep_config(6, 2);
  config.model.dense_layers = {0};
  config.model.dense_dim = 4096;
  EXPECT_THAT(layers_by_stage(config, 2), ElementsAre(1, 5));
}

TEST(Memory, AParameterTakes16BytesOr12) {
  Config config = deep_config(4, 1 << 20);
  const double parameters = 2.0 * (1 << 20) * config.model.emb_dim;
  for (const bool bf16 : {false, true}) {
    config.optimizer.state_precision = StatePrecision::fp32;
    EXPECT_NEAR(estimate_memory(config, {.bf16 = bf16}).state() / parameters, 16, 0.02);
    config.optimizer.state_precision = StatePrecision::bf16;
    EXPECT_NEAR(estimate_memory(config, {.bf16 = bf16}).state() / parameters, 12, 0.02);
  }
}

TEST(Auto, KeepsALayoutThatFitsAndOtherwiseSearches) {
  Config config = deep_config(16, 2);
  config.model.emb_dim = 4096;
  config.model.head_dim = 1024;
  config.parallel.pipeline = 0;
  config.checkpoint.every = 0;
  const auto choose = [&](int64_t gibibytes) {
    JobShape shape{.ranks = 4, .ranks_per_host = 4, .bytes_per_rank = gibibytes << 30};
    choose_layout(config, {0, 0, 0, 0}, shape);
    EXPECT_LE(estimate_memory(config, shape).peak(), shape.bytes_per_rank);
    return shape;
  };
  EXPECT_EQ(choose(64).stages, 1);
  EXPECT_EQ(choose(64).expert_group, 4);
  EXPECT_EQ(choose(5).stages, 4);
}

}  // namespace
}  // namespace conclave
