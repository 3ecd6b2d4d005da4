// The GPU forms of the operations that need only one or two kernel launches each.

#include "core/kernels/gpu/kernels.h"

#include "core/kernels/ops/experts_in_pieces.h"
#include "core/kernels/support/gradients.h"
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

  Tensor forward(const Tensor& x, const Tensor& weight, const Tensor& bias) const override {
    Tensor y = x.dtype() == weight.dtype() ? product(x, weight, x.scalar_type())
                                           : exact_product(x, weight);
    return bias.defined() ? y.add_(bias) : y;
  }

  // Both products take operands in the type of x, even where the weight is fp32.
  void backward(const Tensor& d_y, const Tensor& x, const Weight& weight, const Weight& bias,
                Tensor& d_x) const override {
    const Tensor upstream = d_y.to(x.dtype());
    const bool add = d_x.defined();
    if (!add) d_x = x.new_empty(x.sizes());
    runner().multiply(upstream, weight.value.to(x.dtype()), d_x, add);
    add_to_gradient(weight.grad,
                    [&](const Tensor& sum) { runner().multiply(upstream.t(), x, sum, true); });
    if (!bias.defined()) return;
    add_to_gradient(bias.grad, [&](const Tensor& sum) { sum.add_(d_y.sum(0, false, at::kFloat)); });
  }

 private:
  [[nodiscard]] Tensor product(const Tensor& x, const Tensor& weight, at::ScalarType type) const {
    Tensor y = allocate(x, {x.size(0), weight.size(0)}, type);
    runner().multiply(x, weight.t(), y, false);
    return y;
  }

  // The router's product of bf16 inputs and fp32 weights. An fp32 value is the exact sum of three
  // bf16 ones, so this runs on tensor cores and rounds neither operand.
  [[nodiscard]] Tensor exact_product(const Tensor& x, const Tensor& weight) const {
    constexpr int64_t parts = 3;
    const Tensor split = x.new_empty({parts, weight.size(0), weight.size(1)});
    Tensor rest = weight;
    for (int64_t i = 0; i < parts; ++i) {
      split[i].copy_(rest);
      if (i + 1 < parts) rest = rest.sub(split[i]);
    }
    return product(x, split.flatten(0, 1), at::kFloat).view({-1, parts, weight.size(0)}).sum(1);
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

class Rows final : public OnRunner<RowsKernel> {
 public:
  using OnRunner::OnRunner;

  Tensor gather_sum(const Tensor& rows, const Tensor& slots) const override {
    Tensor result = rows.new_empty({slots.size(0), rows.size(1)});
    runner().run(warp::GatherSum{rows.size(1), slots.size(1), pointer<int32_t>(slots), array(rows),
                                 array(result)},
                 slots.size(0));
    return result;
  }

  void scatter_add(const Tensor& rows, const Tensor& indices, const Tensor& target) const override {
    add_to_gradient(target, [&](const Tensor& sum) {
      const auto [sorted, order] = indices.sort(std::optional<bool>(true), 0);
      runner().run(warp::ScatterAdd{rows.size(0), rows.size(1), pointer<int32_t>(sorted),
                                    pointer<int64_t>(order), array(rows), array(sum)},
                   rows.size(0) * ceil_div(rows.size(1), warp::column_span));
    });
  }
};

class Head final : public OnRunner<HeadKernel> {
 public:
  using OnRunner::OnRunner;

  HeadResult run(const Tensor& x, const Weight& weight, const Tensor& targets,
                 const Tensor& scale) const override {
    // A chunk has enough tokens to give each multiprocessor warps to switch between.
    constexpr int64_t most_chunk_tokens = 4096;
    const int64_t tokens = x.size(0);
    const int64_t chunk = ceil_div(tokens, ceil_div(tokens, most_chunk_tokens));
    const int64_t vocabulary = weight.value.size(0);
    const bool differentiates = scale.defined();
    // cuBLAS is fastest when every side and row is a multiple of 16 bytes. So the logits' rows are
    // padded, and the last few tokens of an odd vocabulary get small products of their own.
    const Tensor buffer = x.new_empty({chunk, round_up(vocabulary, 64)});
    const int64_t bulk = vocabulary % 8 == 0 ? vocabulary : vocabulary / 64 * 64;
    const auto for_each_part = [&](const auto& multiply) {
      if (bulk < vocabulary) multiply(bulk, vocabulary);
      if (bulk > 0) multiply(0, bulk);
    };
    HeadResult result{allocate(x, {tokens}, at::kFloat),
                      differentiates ? x.new_empty(x.sizes()) : Tensor()};
    for (int64_t begin = 0; begin < tokens; begin += chunk) {
      const Tensor inputs = x.slice(0, begin, begin + chunk);
      const Tensor logits = buffer.narrow(0, 0, inputs.size(0));
      for_each_part([&](int64_t first, int64_t end) {
        runner().multiply(inputs, weight.value.slice(0, first, end).t(),
                          logits.slice(1, first, end), false);
      });
      runner().run(warp::CrossEntropy{vocabulary, buffer.size(1), array(buffer),
                                      pointer<int32_t>(targets) + begin,
                                      pointer<float>(result.losses) + begin, pointer<float>(scale)},
                   inputs.size(0));
      if (!differentiates) continue;
      for_each_part([&](int64_t first, int64_t end) {
        runner().multiply(logits.slice(1, first, end), weight.value.slice(0, first, end),
                          result.d_x.slice(0, begin, begin + chunk), /*add=*/end < vocabulary);
      });
      add_to_gradient(weight.grad, [&](const Tensor& sum) {
        for_each_part([&](int64_t first, int64_t end) {
          runner().multiply(logits.slice(1, first, end).t(), inputs, sum.slice(0, first, end),
                            true);
        });
      });
    }
    return result;
  }
};

class AdamW final : public OnRunner<AdamWKernel> {
 public:
  using OnRunner::OnRunner;

  Tensor squared_norm(const Tensor& grad) const override {
    if (is_exact(grad)) return exact_squares(grad);
    const Tensor sums =
        allocate(grad, {ceil_div(grad.numel(), warp::SquaredNorm::span)}, at::kDouble);
    runner().run(warp::SquaredNorm{grad.numel(), array(grad), pointer<double>(sums)}, sums.numel());
    return sums.sum();
  }

  void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
              const Tensor& norm) const override {
    const bool has_copy = shard.value.scalar_type() == at::kBFloat16;
    const Tensor grad = shard.grad.to(at::kFloat);
    if (is_exact(shard.grad)) shard.grad.zero_();
    runner().run(warp::AdamWUpdate{.size = shard.grad.numel(),
                                   .spec = spec,
                                   .step = static_cast<const AdamWStep*>(step.data_ptr()),
                                   .norm = pointer<float>(norm),
                                   .grad = array(grad),
                                   .master = array(shard.master),
                                   .first_moment = array(shard.first_moment),
                                   .second_moment = array(shard.second_moment),
                                   .bf16_copy = has_copy ? array(shard.value) : warp::Array()},
                 ceil_div(shard.grad.numel(), warp::AdamWUpdate::span));
  }
};

}  // namespace

void add_gamma_gradient(const Runner& runner, const Tensor& x, const Tensor& d_y,
                        const Tensor& rstd, const Weight& gamma) {
  const int64_t blocks = ceil_div(x.size(0), warp::GammaGradient::block_rows);
  const Tensor sums = rstd.new_empty({blocks, x.size(1)});
  runner.run(warp::GammaGradient{x.size(0), x.size(1), gamma.grad.numel(), array(x), x.stride(0),
                                 array(d_y), pointer<float>(rstd), array(sums)},
             blocks * ceil_div(x.size(1), warp::column_span));
  add_to_gradient(gamma.grad,
                  [&](const Tensor& sum) { sum.add_(sums.view({-1, sum.numel()}).sum(0)); });
}

Kernels make_kernels(const std::string& name, const SharedRunner& runner) {
  constexpr int64_t router_tokens_per_warp = 4;
  const auto run_router = [runner](const warp::RouterStage& stage, int64_t warps) {
    std::visit([&](const auto& kernel) { runner->run(kernel, warps); }, stage);
  };
  const auto rows = std::make_shared<Rows>(runner);
  return {.name = name,
          .linear = std::make_shared<Linear>(runner),
          .norm = std::make_shared<Norm>(runner),
          .attention = make_attention(runner),
          .router = warp::make_router(run_router, router_tokens_per_warp),
          .experts = experts_part_by_part(make_experts(runner, rows)),
          .rows = rows,
          .head = std::make_shared<Head>(runner),
          .adamw = std::make_shared<AdamW>(runner)};
}

}  // namespace conclave::gpu
