// Muon on the CPU. Values are rounded to bf16 at the same points as in torch.optim.Muon.

#include "core/kernels/cpu/kernels.h"
#include "core/kernels/warp/lanes.h"
#include "core/kernels/warp/muon_kernel.h"

namespace conclave::cpu {
namespace {

class Muon final : public warp::MuonPasses {
 public:
  explicit Muon(const Routines& simd) : simd_(simd) {}

  void orthogonalise(const std::vector<Tensor>& stacks) const override {
    std::vector<Tensor> matrices;
    std::vector<int64_t> work;
    for (const Tensor& stack : stacks) {
      std::ranges::move(stack.unbind(), std::back_inserter(matrices));
      work.resize(matrices.size(), std::llround(newton_schulz_flops(stack.size(1), stack.size(2))));
    }
    parallel_uneven(work, [&](int64_t i) {
      newton_schulz(matrix(matrices[i]), matrices[i].size(0), matrices[i].size(1));
    });
  }

 private:
  void run(const warp::MuonAdvance& kernel, int64_t warps) const override {
    run_on_threads(kernel, warps);
  }
  void run(const warp::MuonApply& kernel, int64_t warps) const override {
    run_on_threads(kernel, warps);
  }

  static void run_on_threads(const auto& kernel, int64_t warps) {
    parallel_blocks(warps, 32, [&](Range block) {
      const auto own = kernel;  // a copy, which the stores cannot alias
      for (int64_t i = block.begin; i < block.end; ++i) own(i, warp::SingleLane{});
    });
  }

  // A tall matrix is multiplied from the right, so that it need not be transposed.
  void newton_schulz(const Matrix& x, int64_t rows, int64_t columns) const {
    const int64_t size = rows * columns;
    const int64_t side = std::min(rows, columns);
    const Gemm gemm{simd_, simd_.multiplies_bf16 ? Type::bf16 : Type::fp32};
    thread_local Scratch for_gram;
    thread_local Scratch for_sums;
    const Matrix gram{for_gram.reserve(ceil_div(side * side, 2)), Type::bf16, side};
    float* sums = for_sums.reserve(size);
    const auto blend = [&](const Matrix& own, float kept, float added, int64_t count) {
      parallel_blocks(count, int64_t{1} << 16, [&](Range block) {
        simd_.blend(own.from(0, block.begin).data, kept, sums + block.begin, added, block.size());
      });
    };

    simd_.copy(x, dense(sums, columns), rows, columns);
    double squares = 0;
    simd_.sum_of_squares(dense(sums, columns), size, &squares);
    const float norm = at::BFloat16(static_cast<float>(std::sqrt(squares)));
    blend(x, 0, 1 / std::max(norm, NewtonSchulz::least_norm), size);
    const bool is_tall = rows > columns;
    const Matrix wide = is_tall ? x.t() : x;
    for (int step = 0; step < NewtonSchulz::steps; ++step) {
      gemm.multiply(wide, wide.t(), gram, {side, side, size / side});
      gemm.multiply(gram, gram, dense(sums, side), {side, side, side});
      blend(gram, NewtonSchulz::b, NewtonSchulz::c, side * side);
      gemm.multiply(is_tall ? x : gram, is_tall ? gram : x, dense(sums, columns),
                    {rows, columns, side});
      blend(x, NewtonSchulz::a, 1, size);
    }
    simd_.scale(x.data, Type::bf16, size, muon_scale(rows, columns));
  }

  const Routines& simd_;
};

}  // namespace

std::shared_ptr<const MuonKernel> make_muon(const Routines& simd) {
  return std::make_shared<Muon>(simd);
}

}  // namespace conclave::cpu
