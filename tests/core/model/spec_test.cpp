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

}  // namespace
}  // namespace conclave
