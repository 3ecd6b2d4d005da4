// What the GPU's code does to its caller's streams and flags, and at the limits of its products.

#include "core/kernels/device.h"

#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <gmock/gmock.h>

#include "core/kernels/gpu/trial.h"
#include "core/kernels/support/comparison.h"
#include "core/kernels/support/fallback.h"

namespace conclave {
namespace {

class GpuCode : public testing::Test {
 protected:
  void TearDown() override {
    listen_for_fallbacks(before);
    unsetenv("CONCLAVE_SIMULATED_FAULTS");
  }

  std::vector<std::string> warnings;
  FallbackListener before = listen_for_fallbacks(
      [this](FallbackCause, const std::string& text) { warnings.push_back(text); });
};

TEST_F(GpuCode, WorksOnTheCallersStream) {
  const c10::cuda::CUDAStream own = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard guard(own);
  const Tensor x = at::ones({8, 8}, at::device(own.device()));
  const auto gpu = open_gpu(0);
  EXPECT_EQ(gpu->tuned_kernels({}).linear->forward(x, {x}, {}).sum().item<float>(), 512);
  gpu->record([&] { x.add_(1); })();
  EXPECT_EQ(x.sum().item<float>(), 128);
  EXPECT_EQ(c10::cuda::getCurrentCUDAStream().id(), own.id());
}

TEST_F(GpuCode, LeavesLibTorchsFlagsAsItFoundThem) {
  setenv("CONCLAVE_SIMULATED_FAULTS", "flash_attention", 1);
  const auto gpu = open_gpu(0);
  const Kernels kernels = gpu->tuned_kernels({});
  const Tensor qkv = at::ones({4, 24}, at::device(gpu->location()).dtype(at::kBFloat16));
  at::Context& flags = at::globalContext();
  for (const bool found : {true, false}) {
    flags.setDeterministicAlgorithms(found, found);
    const AttentionSpec spec{
        .length = 4, .heads = 1, .kv_heads = 1, .head_dim = 8, .repeatable = !found};
    const AttentionOutput attended = kernels.attention->forward(qkv, spec);
    std::ignore = kernels.attention->backward(attended.output, qkv, attended, spec);
    EXPECT_EQ(flags.deterministicAlgorithms(), found);
    EXPECT_EQ(flags.deterministicAlgorithmsWarnOnly(), found);
    EXPECT_TRUE(flags.deterministicFillUninitializedMemory() && flags.userEnabledFlashSDP());
  }
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("flash attention failed")));
}

TEST_F(GpuCode, RecoversFromABackwardPassThatFailsWithoutATrial) {
  setenv("CONCLAVE_SIMULATED_FAULTS", "cudnn_attention_backward", 1);
  const auto gpu = open_gpu(0);
  for (const Deviation& found : compare_with_reference(gpu->tuned_kernels({}), gpu->location(),
                                                       at::kBFloat16, {.length = 8})) {
    EXPECT_TRUE(found.passed()) << found.operation << found.exception;
  }
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("cuDNN attention failed")));
}

TEST_F(GpuCode, TheTrialFindsNoFaultWhereAGroupIsASingleRow) {
  const auto gpu = open_gpu(0);
  for (int seed = 1; seed <= 12; ++seed) {
    at::manual_seed(seed);
    const gpu::TrialShape shape{.tokens = 1,
                                .width = 16,
                                .experts = 1,
                                .top_k = 1,
                                .expert_width = 16,
                                .activation = Activation::swiglu,
                                .lora_rank = 2,
                                .routed_width = 16};
    EXPECT_EQ(gpu::run_trial(Fusable::experts, shape, gpu->cutlass_runner(), gpu->location()).fault,
              "");
  }
}

TEST_F(GpuCode, KeepsTensorsOf2To31ElementsFromTheGroupedProduct) {
  const auto gpu = open_gpu(0);
  const auto wait = [&](int64_t experts, int64_t width, int64_t assignments) {
    const Tensor one = at::zeros({}, at::device(gpu->location()).dtype(at::kBFloat16));
    return gpu->tuned_kernels({}).experts->host_wait({{one.expand({experts, 2 * width, 4096})},
                                                      {one.expand({experts, 4096, width})},
                                                      Activation::swiglu},
                                                     assignments);
  };
  EXPECT_EQ(wait(64, 2048, (1 << 19) - 65), HostWait::none);
  EXPECT_EQ(wait(64, 2048, (1 << 19) - 64), HostWait::for_settings);  // with the spare rows
  EXPECT_EQ(wait(8, 4096, 1 << 18), HostWait::for_settings);
  EXPECT_EQ(wait(128, 2048, 8), HostWait::for_settings);
}

}  // namespace
}  // namespace conclave
