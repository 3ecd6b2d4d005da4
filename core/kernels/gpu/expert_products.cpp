#include "core/kernels/gpu/expert_products.h"

#include "core/kernels/gpu/decoding.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/support/fallback.h"
#include "core/util/text.h"

namespace conclave::gpu {
namespace {

constexpr const char* instead = ", so each expert takes a product of its own, which is slower";

// The grouped GEMM needs bf16 rows that are multiples of 16 bytes, and under 1,024 groups. It makes
// illegal memory accesses once an operand or its result has 2³¹ elements.
bool suits_grouped_product(const ExpertWeights& weights, int64_t assignments) {
  if (weights.up.format || weights.down.format) return false;
  const Tensor& up = weights.up.value;
  const int64_t experts = up.size(0);
  const int64_t largest =
      std::max(up.numel(), (assignments + experts) * std::max(up.size(1), up.size(2)));
  const int64_t rank = weights.up_adapter.defined() ? weights.up_adapter.a.value.size(1) : 0;
  return rank % 8 == 0 && up.scalar_type() == at::kBFloat16 && experts < 1024 &&
         up.size(2) % 8 == 0 && weights.down.value.size(2) % 8 == 0 && largest <= INT32_MAX;
}

Weight one_of(const Weight& stack, int64_t expert) {
  return {.value = stack.value[expert], .format = stack.format};
}

void for_each_group(const Groups& groups,
                    const std::function<void(int64_t expert, int64_t begin, int64_t end)>& task) {
  const Tensor ends = groups.ends.cpu();
  const auto* end = pointer<int32_t>(ends);
  for (int64_t expert = 0, begin = 0; expert < ends.numel(); begin = end[expert++]) {
    if (end[expert] > begin) task(expert, begin, end[expert]);
  }
}

}  // namespace

HostWait ExpertProducts::host_wait(const ExpertWeights& weights, int64_t assignments) {
  if (!suits_grouped_product(weights, assignments)) return HostWait::for_settings;
  if (!std::exchange(has_tried_, true)) try_out(weights.up.value);
  return is_usable_ ? HostWait::none : HostWait::for_device;
}

// LibTorch has a different kernel for each operand layout, and for small and large groups. Testing
// them all now avoids a switch to the fallback in the middle of a run.
void ExpertProducts::try_out(const Tensor& weights) {
  if (!runner_->has_grouped_product()) {
    is_usable_ = false;
    return warn_of_fallback(FallbackCause::unavailable,
                            concat("LibTorch has no grouped product for this GPU", instead));
  }
  for (const int64_t side : {8, 256}) {
    const Tensor square = weights.new_zeros({side, side});
    const Tensor ends = allocate(square, {1}, at::kInt).fill_(side);
    grouped(square, square.unsqueeze(0), ends);
    grouped(square, square.unsqueeze(0).mT(), ends);
    grouped(square.t(), square, ends);
  }
}

Tensor ExpertProducts::grouped(const Tensor& left, const Tensor& right, const Tensor& ends) {
  if (!is_usable_ || !ends.defined() || ends.is_cpu()) return {};
  try {
    return runner_->grouped_product(left, right, ends);
  } catch (const std::exception&) {
    const std::string reason = reason_for_fallback();
    is_usable_ = false;
    warn_of_fallback(FallbackCause::failed,
                     concat("the grouped product failed (", reason, ")", instead));
    return {};
  }
}

Tensor ExpertProducts::forward(const Tensor& x, const Weight& weights, const Groups& groups) {
  Tensor y = grouped(x, weights.value.mT(), groups.ends);
  if (y.defined()) return y;
  y = x.new_empty({x.size(0), weights.value.size(1)});
  for_each_group(groups, [&](int64_t expert, int64_t begin, int64_t end) {
    multiply_forward(*runner_, x.slice(0, begin, end), one_of(weights, expert),
                     y.slice(0, begin, end));
  });
  return y;
}

Tensor ExpertProducts::backward(const Tensor& d_y, const Weight& weights, const Groups& groups) {
  Tensor d_x = grouped(d_y, weights.value, groups.ends);
  if (d_x.defined()) return d_x;
  d_x = d_y.new_empty({d_y.size(0), weights.columns()});
  for_each_group(groups, [&](int64_t expert, int64_t begin, int64_t end) {
    multiply_backward(*runner_, d_y.slice(0, begin, end), one_of(weights, expert),
                      d_x.slice(0, begin, end), /*add=*/false);
  });
  return d_x;
}

void ExpertProducts::add_gradient(const Tensor& d_y, const Tensor& x, const Tensor& grad,
                                  const Groups& groups) {
  if (const Tensor addend = grouped(d_y.t(), x, groups.packed_ends); addend.defined()) {
    const int64_t size = grad.size(1) * grad.size(2);
    return runner_->run(warp::AddGroups{size, pointer<int32_t>(groups.packed_indices),
                                        array(addend), gradient_of(grad)},
                        grad.size(0) * ceil_div(size, warp::AddGroups::span));
  }
  for_each_group(groups, [&](int64_t expert, int64_t begin, int64_t end) {
    add_product(*runner_, d_y.slice(0, begin, end).t(), x.slice(0, begin, end), grad[expert]);
  });
}

}  // namespace conclave::gpu
