// The GPU head, a chunk of tokens at a time. With cuBLAS alone, a chunk's logits are written, read
// twice and overwritten by the loss, and read by two products. Fused, they are written once and
// read by the two products. A quantised head is never fused, since its backward product has to
// decode it in any case.

#include "core/kernels/gpu/decoding.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/ops/head_spec.h"

namespace conclave::gpu {
namespace {

struct Chunk {
  Tensor x;
  Tensor logits;            // [tokens, V rounded up]; in the end their gradient, up to `factors`
  warp::CrossEntropy loss;  // on `logits`
};

// What the two backward products need beside Chunk::logits.
struct RowFactors {
  Tensor factors;   // [tokens] fp32, or undefined for ones
  Tensor scaled_x;  // Chunk::x times them
};

// cuBLAS is fastest when every side and row is a multiple of 16 bytes. So the logits' rows are
// padded, and the last few tokens of an odd vocabulary get small products of their own.
void for_each_part(int64_t vocabulary, const std::function<void(int64_t, int64_t)>& multiply) {
  const int64_t bulk = vocabulary % 8 == 0 ? vocabulary : vocabulary / 64 * 64;
  if (bulk < vocabulary) multiply(bulk, vocabulary);
  if (bulk > 0) multiply(0, bulk);
}

class Head final : public HeadKernel {
 public:
  Head(SharedRunner runner, const GpuOptions& options)
      : runner_(std::move(runner)),
        fuses_(options.fuses(Fusable::head)),
        chunk_(gpu_head_chunk(options.device_bytes)) {}

  HeadResult run(const Tensor& x, const Weight& weight, const Tensor& targets, const Tensor& scale,
                 float cap) const override {
    const int64_t tokens = x.size(0);
    const int64_t each = ceil_div(tokens, ceil_div(tokens, chunk_));
    const int64_t vocabulary = weight.value.size(0);
    const bool fuses =
        fuses_ && !weight.format && x.scalar_type() == at::kBFloat16 && suits_cutlass(x.size(1));
    const Tensor buffer = runner_->new_output(x, {each, round_up(vocabulary, 64)}, x.scalar_type());
    HeadResult result{allocate(x, {tokens}, at::kFloat),
                      scale.defined() ? x.new_empty(x.sizes()) : Tensor()};
    const int64_t stride = stride_of_scale(scale);
    for (int64_t begin = 0; begin < tokens; begin += each) {
      const Chunk chunk{x.slice(0, begin, begin + each),
                        buffer.slice(0, 0, tokens - begin),
                        {vocabulary,
                         buffer.size(1),
                         array(buffer),
                         pointer<int32_t>(targets) + begin,
                         pointer<float>(result.losses) + begin,
                         pointer<float>(scale) + begin * stride,
                         stride,
                         {cap}}};
      const RowFactors rows = fuses ? fused_loss(chunk, weight.value) : library_loss(chunk, weight);
      if (scale.defined()) backward(chunk, rows, weight, result.d_x.slice(0, begin, begin + each));
    }
    return result;
  }

 private:
  [[nodiscard]] RowFactors library_loss(const Chunk& chunk, const Weight& weight) const {
    for_each_part(weight.value.size(0), [&](int64_t first, int64_t end) {
      multiply_forward(*runner_, chunk.x, rows_of(weight, first, end),
                       chunk.logits.slice(1, first, end));
    });
    runner_->run(chunk.loss, chunk.x.size(0));
    return {.scaled_x = chunk.x};
  }

  [[nodiscard]] RowFactors fused_loss(const Chunk& chunk, const Tensor& weight) const {
    const Tensor& x = chunk.x;
    const warp::CrossEntropy& loss = chunk.loss;
    const auto tokens = static_cast<int32_t>(x.size(0));
    const auto width = static_cast<int32_t>(x.size(1));
    const Tensor target_logits = allocate(x, {tokens}, at::kFloat);
    runner_->run(warp::TargetLogits{width, array(x), array(weight), loss.targets,
                                    pointer<float>(target_logits), loss.capped},
                 tokens);
    const Tensor sums =
        runner_->new_output(x, {tokens, ceil_div(loss.vocabulary, tile::tile_columns)}, at::kFloat);
    runner_->run(tile::Odds{{{nullptr, 1, tokens},
                             bf16(x),
                             nullptr,
                             bf16(weight),
                             width,
                             static_cast<int32_t>(loss.vocabulary)},
                            loss.targets,
                            pointer<float>(target_logits),
                            loss.scale ? bf16(chunk.logits) : nullptr,
                            static_cast<int32_t>(loss.stride),
                            pointer<float>(sums),
                            loss.capped});
    RowFactors rows;
    if (loss.scale) rows = {sums.new_empty({tokens}), x.new_empty(x.sizes())};
    runner_->run(warp::OddsLoss{loss, width, array(x), array(weight), pointer<float>(target_logits),
                                sums.size(1), pointer<float>(sums), pointer<float>(rows.factors),
                                array(rows.scaled_x)},
                 tokens);
    return rows;
  }

  void backward(const Chunk& chunk, const RowFactors& rows, const Weight& weight,
                const Tensor& d_x) const {
    const int64_t vocabulary = weight.value.size(0);
    for_each_part(vocabulary, [&](int64_t first, int64_t end) {
      const Tensor d_logits = chunk.logits.slice(1, first, end);
      multiply_backward(*runner_, d_logits, rows_of(weight, first, end), d_x,
                        /*add=*/end < vocabulary);
      if (!weight.is_trained()) return;
      add_product(*runner_, d_logits.t(), rows.scaled_x, weight.grad.slice(0, first, end));
    });
    if (!rows.factors.defined()) return;
    runner_->run(warp::ScaleRows{d_x.size(1), array(d_x), pointer<float>(rows.factors)},
                 d_x.size(0));
  }

  SharedRunner runner_;
  bool fuses_;
  int64_t chunk_;  // the most tokens at a time
};

}  // namespace

std::shared_ptr<const HeadKernel> make_head(SharedRunner runner, const GpuOptions& options) {
  return std::make_shared<Head>(std::move(runner), options);
}

}  // namespace conclave::gpu
