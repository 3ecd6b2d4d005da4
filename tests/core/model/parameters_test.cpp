#include "core/model/parameters.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "core/model/spec.h"
#include "tests/support/tiny_model.h"

namespace conclave {
namespace {

Parameters holding(const std::vector<int64_t>& experts, int64_t divisible_by = 1) {
  const Config config = tiny_config(false);
  Parameters parameters(ModelSpec(config).parameters,
                        {at::kCPU, at::kFloat, {{0}, experts}, false, divisible_by});
  parameters.load(initial_weights(config));
  return parameters;
}

TEST(Parameters, ExpertsDifferAndDoNotDependOnWhoHoldsThem) {
  const Tensor some = holding({1, 3, 4}, 3).at("layers.1.moe.experts.up").value;
  const Tensor all = holding({0, 1, 2, 3, 4}).at("layers.1.moe.experts.up").value;
  EXPECT_TRUE(some.equal(all.index_select(0, at::tensor({1, 3, 4}))));
  EXPECT_EQ(std::get<0>(at::unique_dim(all, 0)).size(0), 5);
  EXPECT_NEAR(all.std().item<float>(), 0.02, 0.002);
}

TEST(Parameters, AReferenceFollowsExpertsToTheirNewMemory) {
  Parameters parameters = holding({1});
  const Weight& up = parameters.at("layers.1.moe.experts.up");
  parameters.replace_experts(1, {0, 2},
                             [](const Bucket&, const Bucket& fresh) { fresh.value.fill_(7); });
  EXPECT_TRUE(up.value.equal(at::full({2, 13, 24}, 7.0F)));
}

TEST(Parameters, AMisspeltNameIsAnError) {
  const auto fails = testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("final_nrom"));
  const Parameters parameters = holding({1});
  EXPECT_THAT([&] { std::ignore = parameters.at("final_nrom"); }, fails);
  EXPECT_THAT([&] { std::ignore = parameters.at_if(true, "final_nrom"); }, fails);
  EXPECT_THAT([] { initial_weights(tiny_config(false)).read("final_nrom", 0, {}); }, fails);
}

}  // namespace
}  // namespace conclave
