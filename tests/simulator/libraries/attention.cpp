// Simulates LibTorch's choice among its attention back ends, and their failures. The CPU's fused
// kernel stands in for every fused back end.

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "tests/simulator/gpu/machine.h"
#include "tests/simulator/libraries/tensors.h"

namespace conclave::simulator {
namespace {

using at::SDPBackend;
using at::Tensor;

SDPBackend choose(const Tensor& queries, bool has_groups, bool has_mask) {
  const at::Context& flags = at::globalContext();
  const int64_t size = queries.size(3);
  const bool is_bf16 = queries.scalar_type() == at::kBFloat16;
  if (flags.userEnabledCuDNNSDP() && sm_version() >= 90 && is_bf16 && size % 8 == 0 &&
      size <= 128 && !flags.deterministicAlgorithms()) {
    return SDPBackend::cudnn_attention;
  }
  if (flags.userEnabledFlashSDP() && is_bf16 && size <= 256 && !has_mask)
    return SDPBackend::flash_attention;
  if (flags.userEnabledMemEfficientSDP() && !has_groups &&
      size * queries.element_size() % 16 == 0) {
    return SDPBackend::efficient_attention;
  }
  return SDPBackend::math;
}

int64_t report_choice(const Tensor& queries, const Tensor& /*keys*/, const Tensor& /*values*/,
                      const std::optional<Tensor>& mask, double /*dropout*/, bool /*is_causal*/,
                      std::optional<double> /*scale*/, bool has_groups) {
  return static_cast<int64_t>(choose(queries, has_groups, mask.has_value()));
}

int64_t start_forward(const Tensor& queries, const Tensor& /*keys*/, const Tensor& /*values*/,
                      const std::optional<Tensor>& mask, double /*dropout*/, bool /*is_causal*/,
                      std::optional<double> /*scale*/, bool has_groups) {
  const SDPBackend chosen = choose(queries, has_groups, mask.has_value());
  TORCH_CHECK(chosen != SDPBackend::cudnn_attention ||
                  !(is_broken("cudnn_attention") || is_broken("nvrtc")),
              "simulated failure of cuDNN");
  TORCH_CHECK(chosen != SDPBackend::flash_attention || !is_broken("flash_attention"),
              "simulated failure");
  TORCH_CHECK(chosen != SDPBackend::efficient_attention || !is_broken("efficient_attention"),
              "simulated failure");
  return static_cast<int64_t>(chosen == SDPBackend::math ? chosen : SDPBackend::flash_attention);
}

void run_backward(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const Tensor& queries =
      torch::jit::peek(*stack, 1, operation.schema().arguments().size()).toTensor();
  TORCH_CHECK(choose(queries, false, false) != SDPBackend::cudnn_attention ||
                  !is_broken("cudnn_attention_backward"),
              "simulated failure of cuDNN's backward pass");
  run_on_cpu_kernel(operation, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(start_forward);
  library.impl("_fused_sdp_choice", report_choice);
  library.impl("_scaled_dot_product_flash_attention_for_cpu_backward",
               torch::CppFunction::makeFromBoxedFunction<run_backward>());
}

}  // namespace
}  // namespace conclave::simulator
