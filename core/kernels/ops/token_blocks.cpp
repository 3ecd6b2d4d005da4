#include "core/kernels/ops/token_blocks.h"

#include <ATen/ops/cat.h>

#include "core/kernels/ops/experts_in_pieces.h"
#include "core/kernels/support/gradients.h"

namespace conclave {
namespace {

// Even products that add over no tokens go by blocks, since a library chooses its order of sums by
// the number of rows.
class LinearInBlocks final : public LinearKernel {
 public:
  LinearInBlocks(std::shared_ptr<const LinearKernel> whole, int64_t block)
      : whole_(std::move(whole)), block_(block) {}

  Tensor forward(const Tensor& x, const Weight& weight, const Weight& bias) const override {
    if (x.size(0) <= block_) return whole_->forward(x, weight, bias);
    std::vector<Tensor> results = x.split(block_);
    for (Tensor& rows : results) rows = whole_->forward(rows, weight, bias);
    return at::cat(results);
  }

  void backward(const Tensor& d_y, const Tensor& x, const Weight& weight, const Weight& bias,
                Tensor& d_x) const override {
    if (x.size(0) <= block_) return whole_->backward(d_y, x, weight, bias, d_x);
    std::vector<Tensor> results;
    for_each_block(x.size(0), block_, [&](int64_t first, int64_t count) {
      Tensor& own = results.emplace_back(d_x.defined() ? d_x.narrow(0, first, count) : Tensor());
      whole_->backward(d_y.narrow(0, first, count), x.narrow(0, first, count), weight, bias, own);
    });
    if (!d_x.defined()) d_x = at::cat(results);
  }

  // The tokens are the inner dimension of a weight's gradient, and the rows of any other product.
  void add_product(const Tensor& left, const Tensor& right, const Tensor& out) const override {
    for_each_block(left.size(is_exact(out) ? 1 : 0), block_, [&](int64_t first, int64_t count) {
      if (is_exact(out)) {
        whole_->add_product(left.narrow(1, first, count), right.narrow(0, first, count), out);
      } else {
        whole_->add_product(left.narrow(0, first, count), right, out.narrow(0, first, count));
      }
    });
  }

 private:
  std::shared_ptr<const LinearKernel> whole_;
  int64_t block_;
};

}  // namespace

void for_each_block(int64_t rows, int64_t block,
                    const std::function<void(int64_t first, int64_t count)>& task) {
  const int64_t size = block > 0 ? block : rows;
  for (int64_t first = 0; first < rows; first += size) task(first, std::min(size, rows - first));
}

Kernels in_token_blocks(Kernels kernels, int64_t block) {
  if (block == 0) return kernels;
  kernels.linear = std::make_shared<LinearInBlocks>(kernels.linear, block);
  kernels.experts = experts_in_blocks(kernels.experts, block);
  kernels.token_block = block;
  return kernels;
}

}  // namespace conclave
