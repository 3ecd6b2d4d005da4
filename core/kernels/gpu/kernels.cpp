// The GPU forms of the operations that need only one or two kernel launches each.

#include "core/kernels/gpu/kernels.h"

#include "core/kernels/gpu/decoding.h"
#include "core/kernels/ops/experts_in_pieces.h"
#include "core/kernels/reference/formulas.h"
#include "core/kernels/support/gradients.h"
#include "core/kernels/warp/muon_kernel.h"
#include "core/kernels/warp/router_kernel.h"

namespace conclave::gpu {
namespace {

template <class Interface>
class OnRunner : public Interface {
 public:
  explicit OnRunner(SharedRunner runner) : runner_(std::move(runner)) {}

 protected:
  [[nodiscard]] const Runner& runner() const { return *runner_; }

 private:
  SharedRunner runner_;
};

class Linear final : public OnRunner<LinearKernel> {
 public:
  using OnRunner::OnRunner;

  Tensor forward(const Tensor& x, const Weight& weight, const Weight& bias) const override {
    Tensor y = weight.format || x.dtype() == weight.value.dtype()
                   ? product(x, weight, x.scalar_type())
                   : exact_product(x, weight.value);
    return bias.defined() ? y.add_(bias.value) : y;
  }

  // Both products take operands in the type of x, even where the weight is fp32.
  void backward(const Tensor& d_y, const Tensor& x, const Weight& weight, const Weight& bias,
                Tensor& d_x) const override {
    const Tensor upstream = d_y.to(x.dtype());
    const bool add = d_x.defined();
    if (!add) d_x = x.new_empty(x.sizes());
    multiply_backward(runner(), upstream, weight, d_x, add);
    if (weight.is_trained()) add_product(upstream.t(), x, weight.grad);
    if (bias.is_trained()) add_to_gradient(runner(), d_y.sum(0, false, at::kFloat), bias.grad);
  }

  void add_product(const Tensor& left, const Tensor& right, const Tensor& out) const override {
    gpu::add_product(runner(), left, right, out);
  }

 private:
  [[nodiscard]] Tensor product(const Tensor& x, const Weight& weight, at::ScalarType type) const {
    Tensor y = allocate(x, {x.size(0), weight.value.size(0)}, type);
    multiply_forward(runner(), x, weight, y);
    return y;
  }

  // The router's product of bf16 inputs and fp32 weights. An fp32 value is the exact sum of three
  // bf16 ones, so this runs on tensor cores and rounds neither operand.
  [[nodiscard]] Tensor exact_product(const Tensor& x, const Tensor& weight) const {
    constexpr int64_t parts = warp::SplitIntoBf16::parts;
    const Tensor split = x.new_empty({parts, weight.size(0), weight.size(1)});
    runner().run(warp::SplitIntoBf16{weight.numel(), array(weight), array(split)},
                 ceil_div(weight.numel(), warp::column_span));
    return product(x, {split.flatten(0, 1)}, at::kFloat).view({-1, parts, weight.size(0)}).sum(1);
  }
};

class Logits final : public OnRunner<LogitsKernel> {
 public:
  using OnRunner::OnRunner;

 private:
  Tensor multiply(const Tensor& x, const Weight& weight) const override {
    Tensor logits = allocate(x, {x.size(0), weight.value.size(0)}, at::kFloat);
    multiply_forward(runner(), x, weight, logits);
    return logits;
  }
};

class Norm final : public OnRunner<NormKernel> {
 public:
  using OnRunner::OnRunner;

  NormOutput forward(const ResidualStream& stream, const Tensor& gamma, float eps) const override {
    const Tensor& branch = stream.branch;
    NormOutput normed{allocate(branch, branch.sizes(), at::kFloat),
                      branch.new_empty(branch.sizes()), stream.dropout};
    runner().run(warp::NormForward{arguments(normed, gamma, eps), array(stream.residual),
                                   array(branch), array(normed.output)},
                 branch.size(0));
    return normed;
  }

  Tensor backward(const Tensor& d_output, const NormOutput& normed, const Weight& gamma, float eps,
                  const Tensor& d_residual) const override {
    Tensor d_branch = d_output.new_empty(d_output.sizes());
    const Tensor rstd = d_residual.new_empty({d_output.size(0)});
    runner().run(warp::NormBackward{arguments(normed, gamma.value, eps), array(d_output),
                                    array(d_residual), array(d_branch), pointer<float>(rstd)},
                 d_output.size(0));
    add_gamma_gradient(runner(), normed.residual, d_output, rstd, gamma);
    return d_branch;
  }

 private:
  static warp::NormArgs arguments(const NormOutput& normed, const Tensor& gamma, float eps) {
    return {gamma.numel(), eps, normed.dropout, array(gamma), array(normed.residual)};
  }
};

class Gate final : public OnRunner<GateKernel> {
 public:
  using OnRunner::OnRunner;

  Tensor forward(const Tensor& x, const Tensor& logits) const override {
    Tensor y = x.new_empty(x.sizes());
    runner().run(warp::GateForward{{x.numel(), array(x), array(logits)}, array(y)}, spans(x));
    return y;
  }

  Tensor backward(const Tensor& d_y, const Tensor& x, const Tensor& logits) const override {
    Tensor d_logits = x.new_empty(x.sizes());
    runner().run(
        warp::GateBackward{{x.numel(), array(x), array(logits)}, array(d_y), array(d_logits)},
        spans(x));
    return d_logits;
  }

 private:
  static int64_t spans(const Tensor& x) { return ceil_div(x.numel(), warp::GateArgs::span); }
};

// The CPU's router on warps, with one launch to add to the totals.
class Router final : public OnRunner<RouterKernel> {
 public:
  using OnRunner::OnRunner;

  Routing forward(const Tensor& logits, const RouterSpec& spec) const override {
    return stages_->forward(logits, spec);
  }

  Routing forward_share(const Tensor& logits, const RouterSpec& spec,
                        const RouterShare& share) const override {
    return stages_->forward_share(logits, spec, share);
  }

  Tensor backward(const Tensor& d_gates, const Tensor& logits, const Routing& routing,
                  const RouterSpec& spec) const override {
    return stages_->backward(d_gates, logits, routing, spec);
  }

  void add_to_totals(const Routing& routing, const Tensor& losses,
                     const Tensor& counts) const override {
    runner().run(warp::AddToTotals{counts.numel(), pointer<float>(routing.losses),
                                   pointer<int64_t>(routing.counts), pointer<double>(losses),
                                   pointer<double>(counts)},
                 1);
  }

 private:
  static constexpr int64_t tokens_per_warp = 4;

  std::shared_ptr<const RouterKernel> stages_ = warp::make_router(
      [this](const warp::RouterStage& stage, int64_t warps) {
        std::visit([&](const auto& kernel) { runner().run(kernel, warps); }, stage);
      },
      tokens_per_warp);
};

class AdamW final : public OnRunner<AdamWKernel> {
 public:
  using OnRunner::OnRunner;

  Tensor squared_norm(const Tensor& grad) const override {
    if (is_exact(grad)) {
      using Exact = warp::ExactSquaredNorm;
      const Tensor sums = grad.new_empty({ceil_div(grad.numel(), Exact::span), Exact::levels});
      runner().run(Exact{grad.numel(), gradient_of(grad), pointer<double>(sums)}, sums.size(0));
      return sums.sum(0);
    }
    const Tensor sums =
        allocate(grad, {ceil_div(grad.numel(), warp::SquaredNorm::span)}, at::kDouble);
    runner().run(warp::SquaredNorm{grad.numel(), array(grad), pointer<double>(sums)}, sums.numel());
    return sums.sum();
  }

  void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
              const Tensor& norm) const override {
    runner().run(
        warp::AdamWUpdate{
            .size = shard.grad.numel(),
            .spec = spec,
            .step = static_cast<const AdamWStep*>(step.data_ptr()),
            .norm = pointer<float>(norm),
            .grad = gradient_of(shard.grad),
            .value = array(shard.value),
            .low_bits = {reinterpret_cast<uint16_t*>(pointer<int16_t>(shard.low_bits))},
            .first_moment = array(shard.first_moment),
            .second_moment = array(shard.second_moment),
            .has_bf16_moments = shard.first_moment.scalar_type() == at::kBFloat16,
            .site = shard.site},
        ceil_div(shard.grad.numel(), warp::AdamWUpdate::span));
  }
};

// Its products are cuBLAS's batched ones, through LibTorch.
class Muon final : public OnRunner<warp::MuonPasses> {
 public:
  using OnRunner::OnRunner;

  void orthogonalise(const std::vector<Tensor>& stacks) const override {
    for (const Tensor& stack : stacks) {
      const int64_t batch = std::max<int64_t>(1, muon_batch_elements / stack[0].numel());
      // The copy is aligned, so the order of sums does not depend on where the stack is.
      for (const Tensor& part : stack.split(batch))
        part.copy_(reference::newton_schulz(part.clone()));
    }
  }

 private:
  void run(const warp::MuonAdvance& kernel, int64_t warps) const override {
    runner().run(kernel, warps);
  }
  void run(const warp::MuonApply& kernel, int64_t warps) const override {
    runner().run(kernel, warps);
  }
};

}  // namespace

void add_to_gradient(const Runner& runner, const Tensor& terms, const Tensor& grad) {
  runner.run(warp::AddToGradient{grad.numel(), array(terms), gradient_of(grad)},
             ceil_div(grad.numel(), warp::AddToGradient::span));
}

void add_product(const Runner& runner, const Tensor& left, const Tensor& right,
                 const Tensor& grad) {
  if (!is_exact(grad)) return runner.multiply(left, right, grad, /*add=*/true);
  const Tensor terms = allocate(grad, grad.sizes(), at::kFloat);
  runner.multiply(left, right, terms, /*add=*/false);
  add_to_gradient(runner, terms, grad);
}

void add_gamma_gradient(const Runner& runner, const Tensor& x, const Tensor& d_y,
                        const Tensor& rstd, const Weight& gamma) {
  if (!gamma.is_trained()) return;
  const int64_t blocks = ceil_div(x.size(0), warp::GammaGradient::block_rows);
  const Tensor sums = rstd.new_empty({blocks, x.size(1)});
  runner.run(warp::GammaGradient{x.size(0), x.size(1), gamma.grad.numel(), array(x), x.stride(0),
                                 array(d_y), pointer<float>(rstd), array(sums)},
             blocks * ceil_div(x.size(1), warp::column_span));
  add_to_gradient(runner, sums.view({-1, gamma.grad.numel()}).sum(0), gamma.grad);
}

Kernels make_kernels(const std::string& name, const SharedRunner& runner,
                     const GpuOptions& options) {
  const auto rows = make_rows(runner);
  auto experts = make_library_experts(runner, rows);
  if (options.fuses(Fusable::experts)) experts = make_fused_experts(runner, rows, experts);
  return {.name = name,
          .linear = std::make_shared<Linear>(runner),
          .norm = std::make_shared<Norm>(runner),
          .attention = make_flash_attention(
              runner, attention_by_group(make_library_attention(runner), rows)),
          .gate = std::make_shared<Gate>(runner),
          .recurrent = make_recurrent(runner),
          .router = std::make_shared<Router>(runner),
          .experts = experts_part_by_part(experts),
          .rows = rows,
          .head = make_head(runner, options),
          .logits = std::make_shared<Logits>(runner),
          .adamw = std::make_shared<AdamW>(runner),
          .muon = std::make_shared<Muon>(runner)};
}

}  // namespace conclave::gpu
