// The CPU kernels for linear layers, RMSNorm, gates, AdamW and the router, and the set of them all.

#include "core/kernels/cpu/kernels.h"

#include "core/elements/elements.h"
#include "core/kernels/support/gradients.h"
#include "core/kernels/warp/router_kernel.h"

namespace conclave::cpu {
namespace {

constexpr int64_t block_rows = 64;
constexpr int64_t block_elements = int64_t{1} << 16;

class Linear final : public LinearKernel {
 public:
  explicit Linear(const Routines& simd) : simd_(simd) {}

  Tensor forward(const Tensor& x, const Weight& weight, const Weight& bias) const override {
    const int64_t outputs = weight.value.size(0);
    Tensor y = allocate(x, {x.size(0), outputs}, (weight.format ? x : weight.value).scalar_type());
    if (bias.defined()) y.copy_(bias.value);
    const Gemm gemm{simd_, type_of(y)};
    gemm.multiply(matrix(x), matrix(weight).t(), matrix(y), {x.size(0), outputs, x.size(1)},
                  bias.defined() ? Write::add : Write::replace);
    return y;
  }

  void backward(const Tensor& d_y, const Tensor& x, const Weight& weight, const Weight& bias,
                Tensor& d_x) const override {
    // The router's fp32 weight is rounded too, as on a GPU.
    const Gemm gemm{simd_, type_of(x)};
    const int64_t tokens = x.size(0);
    const int64_t inputs = x.size(1);
    const int64_t outputs = d_y.size(1);
    const Write write = d_x.defined() ? Write::add : Write::replace;
    if (!d_x.defined()) d_x = x.new_empty(x.sizes());
    gemm.multiply(matrix(d_y), matrix(weight), matrix(d_x), {tokens, inputs, outputs}, write);
    if (weight.is_trained()) {
      gemm.multiply(matrix(d_y).t(), matrix(x), matrix(weight.grad), {outputs, inputs, tokens},
                    Write::add);
    }
    if (bias.is_trained()) add_rows(simd_, d_y, bias.grad);
  }

  void add_product(const Tensor& left, const Tensor& right, const Tensor& out) const override {
    Gemm{simd_, type_of(left)}.multiply(strided(left), strided(right), strided(out),
                                        {out.size(0), out.size(1), left.size(1)}, Write::add);
  }

 private:
  static Matrix strided(const Tensor& x) {
    const bool is_transposed = x.stride(1) != 1 && x.size(1) > 1;
    return {x.data_ptr(), type_of(x), x.stride(is_transposed ? 1 : 0), nullptr, is_transposed};
  }

  const Routines& simd_;
};

class Norm final : public NormKernel {
 public:
  explicit Norm(const Routines& simd) : simd_(simd) {}

  NormOutput forward(const ResidualStream& stream, const Tensor& gamma, float eps) const override {
    const Tensor& branch = stream.branch;
    NormOutput normed{allocate(branch, branch.sizes(), at::kFloat),
                      branch.new_empty(branch.sizes()), stream.dropout};
    const NormArgs args{branch.size(1), pointer<float>(gamma), eps, stream.dropout};
    parallel_blocks(branch.size(0), block_rows, [&](Range rows) {
      simd_.add_and_norm(args, rows, pointer<float>(stream.residual), matrix(branch),
                         pointer<float>(normed.residual), matrix(normed.output));
    });
    return normed;
  }

  Tensor backward(const Tensor& d_output, const NormOutput& normed, const Weight& gamma, float eps,
                  const Tensor& d_residual) const override {
    const NormArgs args{d_output.size(1), pointer<float>(gamma.value), eps, normed.dropout};
    Tensor d_branch = d_output.new_empty(d_output.sizes());
    const Tensor d_gammas =
        d_residual.new_zeros({ceil_div(d_output.size(0), block_rows), args.width});
    parallel_blocks(d_output.size(0), block_rows, [&](Range rows) {
      simd_.add_and_norm_backward(args, rows, matrix(d_output), pointer<float>(normed.residual),
                                  pointer<float>(d_residual), matrix(d_branch),
                                  pointer<float>(d_gammas) + rows.begin / block_rows * args.width);
    });
    if (gamma.is_trained()) add_rows(simd_, d_gammas, gamma.grad);
    return d_branch;
  }

 private:
  const Routines& simd_;
};

class Gate final : public GateKernel {
 public:
  explicit Gate(const Routines& simd) : simd_(simd) {}

  Tensor forward(const Tensor& x, const Tensor& logits) const override {
    Tensor y = x.new_empty(x.sizes());
    const GateArgs args{matrix(x).data, matrix(logits).data, type_of(x)};
    parallel_blocks(x.numel(), block_elements,
                    [&](Range block) { simd_.apply_gate(args, block, y.data_ptr()); });
    return y;
  }

  Tensor backward(const Tensor& d_y, const Tensor& x, const Tensor& logits) const override {
    Tensor d_logits = x.new_empty(x.sizes());
    const GateArgs args{matrix(x).data, matrix(logits).data, type_of(x)};
    void* gradient = matrix(d_y).data;
    parallel_blocks(x.numel(), block_elements, [&](Range block) {
      simd_.apply_gate_backward(args, block, gradient, d_logits.data_ptr());
    });
    return d_logits;
  }

 private:
  const Routines& simd_;
};

class AdamW final : public AdamWKernel {
 public:
  explicit AdamW(const Routines& simd) : simd_(simd) {}

  Tensor squared_norm(const Tensor& grad) const override {
    const int64_t blocks = ceil_div(grad.numel(), block_elements);
    const int64_t levels = is_exact(grad) ? std::ssize(square_units) : 1;
    const Tensor sums = grad.new_zeros({blocks, levels}, at::kDouble);
    const Matrix values = matrix(grad);
    parallel_blocks(grad.numel(), block_elements, [&](Range block) {
      simd_.sum_of_squares(values.from(0, block.begin), block.size(),
                           pointer<double>(sums) + block.begin / block_elements * levels);
    });
    return sums.cumsum(0)[-1].squeeze();  // cumsum adds in order, for any thread count
  }

  void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
              const Tensor& norm) const override {
    if (!is_usable(*pointer<float>(norm))) {
      shard.grad.zero_();
      return;
    }
    const AdamWArgs args{.spec = spec,
                         .step = *static_cast<const AdamWStep*>(step.data_ptr()),
                         .grad_scale = clip_factor(*pointer<float>(norm), spec.clip_norm),
                         .grad = matrix(shard.grad),
                         .value = shard.value.data_ptr(),
                         .low_bits = pointer<int16_t>(shard.low_bits),
                         .moment_type = type_of(shard.first_moment),
                         .first_moment = shard.first_moment.data_ptr(),
                         .second_moment = shard.second_moment.data_ptr(),
                         .site = shard.site};
    parallel_blocks(shard.grad.numel(), block_elements,
                    [&](Range block) { simd_.adamw(args, block); });
  }

 private:
  const Routines& simd_;
};

struct RouterOnThreads {
  const Routines& simd;

  void operator()(const warp::RouterStage& stage, int64_t blocks) const {
    parallel_tasks(blocks, [&](int64_t block) {
      if (const auto* forward = std::get_if<warp::RouterForward>(&stage)) {
        simd.route(*forward, block);
      } else if (const auto* backward = std::get_if<warp::RouterBackward>(&stage)) {
        simd.route_backward(*backward, block);
      } else {
        std::get<warp::RouterLosses>(stage)(block, warp::SingleLane{});
      }
    });
  }
};

}  // namespace

Matrix matrix(const Weight& weight) {
  Matrix view = matrix(weight.value);
  if (!weight.format) return view;
  const ElementFormat& format = format_of(*weight.format);
  TORCH_CHECK(can_be_held(format.type), "CPU kernels cannot multiply by ", format.name);
  view.blocks = {format.type, static_cast<uint8_t>(format.block_bytes),
                 static_cast<int16_t>(format.block)};
  return view;
}

Kernels make_kernels(const Routines& simd) {
  const auto rows = make_rows(simd);
  return {.name = simd.name,
          .linear = std::make_shared<Linear>(simd),
          .norm = std::make_shared<Norm>(simd),
          .attention = make_attention(simd),
          .gate = std::make_shared<Gate>(simd),
          .recurrent = make_recurrent(simd),
          .router = warp::make_router(RouterOnThreads{simd}, block_rows),
          .experts = make_experts(simd, rows),
          .rows = rows,
          .head = make_head(simd),
          .logits = make_logits(simd),
          .adamw = std::make_shared<AdamW>(simd),
          .muon = make_muon(simd)};
}

}  // namespace conclave::cpu
