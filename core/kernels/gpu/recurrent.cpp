// The GPU form of the recurrent layers. Its launches do not depend on the number of documents or
// chunks. It saves nothing, so the backward pass begins by scanning again.

#include <ATen/ops/cat.h>

#include "core/kernels/device.h"
#include "core/kernels/gpu/kernels.h"

namespace conclave::gpu {
namespace {

using warp::square;

// One call's buffers. Making it runs the scan, as far as the gated norm.
class ScanPass {
 public:
  ScanPass(const Runner& runner, const Tensor& projected, const RecurrentCall& call,
           const RecurrentState& state)
      : runner_(runner),
        call_(call),
        shape_(call.shape),
        projected_(projected),
        taps_(call.conv.value.t().contiguous()),
        tokens_(projected.size(0)) {
    lay_out();
    runner.run(
        warp::Convolve{scan_, array(taps_), array(call.conv_bias.value), array(state.history)},
        tokens_ * channel_spans());
    runner.run(warp::IntoChunks{scan_}, row_warps(2 * shape_.key_heads + shape_.heads));
    runner.run(warp::ScanPairs{scan_}, units());
    if (shape_.is_delta()) runner.run(warp::ScanInverse{scan_}, 2 * units());
    const bool goes_on = state.memory.defined();
    runner.run(warp::ScanEnds{scan_, array(state.memory), /*is_after=*/false}, scan_.strands());
    runner.run(warp::ScanStates{scan_, goes_on}, scan_.strands());
    if (goes_on)
      runner.run(warp::ScanEnds{scan_, array(state.memory), /*is_after=*/true}, scan_.strands());
    runner.run(warp::ScanOutputs{scan_}, units() * (scan_.value_stride / square));
  }

  [[nodiscard]] Tensor output() const {
    Tensor y = projected_.new_empty({tokens_, shape_.value_width()});
    runner_.run(warp::GatedNorm{norm(), array(y)}, norm_groups());
    return y;
  }

  [[nodiscard]] Tensor gradient(const Tensor& d_output) {
    Tensor d_projected = projected_.new_empty(projected_.sizes());
    through_norm(d_output, d_projected);
    const int64_t of_values = units() * square * scan_.value_stride;
    const int64_t of_keys = units() * square * scan_.key_stride;
    const warp::ScanGradients all{scan_,
                                  array(d_projected),
                                  buffer(of_values),
                                  buffer(of_values),
                                  buffer(of_values),
                                  buffer(units() * state_size()),
                                  buffer(of_keys),
                                  buffer(of_keys)};
    runner_.run(warp::GradientIntoChunks{all}, row_warps(shape_.heads));
    runner_.run(warp::ScanStatesBackward{all}, scan_.strands());
    runner_.run(warp::ScanPairsBackward{all}, units());
    runner_.run(warp::ScanKeysBackward{all}, units());
    const Tensor terms = allocate(projected_, {tokens_, 3, shape_.heads}, at::kFloat);
    runner_.run(warp::ScanScalarsBackward{all, pointer<float>(terms)}, units());
    if (call_.log_rate.is_trained()) {
      const Tensor sums = terms.sum(0);
      add(sums[0], call_.log_rate);
      add(sums[1], call_.decay_bias);
      add(sums[2], call_.skip);
    }
    runner_.run(warp::IntoChunksBackward{all}, row_warps(2 * shape_.key_heads + shape_.heads));
    runner_.run(warp::ConvolveBackward{all, array(taps_)}, tokens_ * channel_spans());
    if (call_.conv.is_trained()) add_convolution_gradients();
    return d_projected;
  }

 private:
  void lay_out() {
    const DocumentLayout* packed = call_.documents;
    const int64_t documents = packed ? std::ssize(packed->lengths) : tokens_ / call_.length;
    chunks_ = packed ? tokens_ / square + documents : documents * ceil_div(call_.length, square);
    scan_ = {.shape = shape_,
             .key_stride = static_cast<int32_t>(round_up(shape_.key_dim, square)),
             .value_stride = static_cast<int32_t>(round_up(shape_.value_dim, square)),
             .tokens = static_cast<int32_t>(tokens_),
             .documents = static_cast<int32_t>(documents),
             .starts = packed ? pointer<int32_t>(packed->starts) : nullptr,
             .positions = packed ? pointer<int32_t>(packed->positions) : nullptr,
             .projected = array(projected_),
             .log_rate = pointer<float>(call_.log_rate.value),
             .decay_bias = pointer<float>(call_.decay_bias.value),
             .skip = pointer<float>(call_.skip.value),
             .channels = buffer(tokens_ * shape_.channels()),
             .mixed = buffer(tokens_ * shape_.value_width())};
    for (warp::Array* keys : {&scan_.q, &scan_.k})
      *keys = buffer(chunks_ * shape_.key_heads * square * scan_.key_stride);
    for (warp::Array* values : {&scan_.v, &scan_.u, &scan_.faded_u})
      *values = buffer(units() * square * scan_.value_stride);
    scan_.p = buffer(units() * square * square);
    if (shape_.is_delta()) scan_.inverse = buffer(units() * square * square);
    scan_.lower = floats(units() * square * square);
    scan_.states = buffer(units() * state_size());
    scan_.running = floats(documents * shape_.heads * state_size());
    scan_.scalars = floats(units() * static_cast<int>(warp::Scalar::count) * square);
  }

  void through_norm(const Tensor& d_output, const Tensor& d_projected) const {
    Tensor terms;
    if (call_.norm.is_trained()) terms = allocate(d_output, d_output.sizes(), at::kFloat);
    runner_.run(warp::GatedNormBackward{norm(), array(d_output), array(d_projected), array(terms)},
                norm_groups());
    if (terms.defined()) add(terms.view({-1, call_.norm.value.numel()}).sum(0), call_.norm);
  }

  void add_convolution_gradients() const {
    const Tensor terms = allocate(
        projected_, {ceil_div(tokens_, square), shape_.taps + 1, shape_.channels()}, at::kFloat);
    runner_.run(warp::ConvolutionTerms{scan_, array(terms)},
                terms.size(0) * terms.size(1) * channel_spans());
    const Tensor sums = terms.sum(0);
    add(sums.narrow(0, 0, shape_.taps).t().contiguous(), call_.conv);
    add(sums[shape_.taps], call_.conv_bias);
  }

  void add(const Tensor& terms, const Weight& weight) const {
    if (weight.is_trained()) add_to_gradient(runner_, terms, weight.grad);
  }

  warp::Array buffer(int64_t size) {
    return array(buffers_.emplace_back(projected_.new_empty({size})));
  }
  float* floats(int64_t size) {
    return pointer<float>(buffers_.emplace_back(allocate(projected_, {size}, at::kFloat)));
  }

  [[nodiscard]] warp::GatedNormArgs norm() const {
    return {shape_, scan_.projected, scan_.mixed, array(call_.norm.value), call_.eps};
  }
  [[nodiscard]] int64_t norm_groups() const {
    return tokens_ * shape_.value_width() / shape_.norm_group();
  }
  [[nodiscard]] int64_t units() const { return chunks_ * shape_.heads; }
  [[nodiscard]] int64_t state_size() const {
    return int64_t{scan_.key_stride} * scan_.value_stride;
  }
  [[nodiscard]] int64_t channel_spans() const {
    return ceil_div(shape_.channels(), warp::column_span);
  }
  [[nodiscard]] int64_t row_warps(int64_t heads) const {
    return chunks_ * heads * warp::HeadRow::warps_per_head;
  }

  const Runner& runner_;
  const RecurrentCall& call_;
  const RecurrentShape& shape_;
  Tensor projected_;
  Tensor taps_;
  int64_t tokens_;
  int64_t chunks_ = 0;
  warp::Scan scan_{};
  std::vector<Tensor> buffers_;
};

class Recurrent final : public RecurrentKernel {
 public:
  explicit Recurrent(SharedRunner runner) : runner_(std::move(runner)) {}

  RecurrentOutput forward(const Tensor& projected, const RecurrentCall& call) const override {
    return {ScanPass(*runner_, projected, call, {}).output()};
  }

  Tensor backward(const Tensor& d_output, const Tensor& projected,
                  const RecurrentOutput& /*result*/, const RecurrentCall& call) const override {
    return ScanPass(*runner_, projected, call, {}).gradient(d_output);
  }

  Tensor extend(const Tensor& projected, const RecurrentCall& call,
                const RecurrentState& state) const override {
    const RecurrentShape& shape = call.shape;
    Tensor y = ScanPass(*runner_, projected, call, state).output();
    const Tensor latest =
        projected.slice(0, 1 - shape.taps).narrow(1, shape.channels_column(), shape.channels());
    state.history.copy_(at::cat({state.history, latest}).slice(0, 1 - shape.taps));
    return y;
  }

  Tensor step(const Tensor& projected, const RecurrentCall& call,
              const std::vector<RecurrentState>& states, const Device& device) const override {
    const RecurrentShape& shape = call.shape;
    const int64_t count = projected.size(0);
    std::vector<int64_t> addresses;
    for (const auto& [history, memory] : states) {
      addresses.push_back(reinterpret_cast<int64_t>(history.data_ptr()));
      addresses.push_back(reinterpret_cast<int64_t>(memory.data_ptr()));
    }
    const Tensor table = device.copy_of(addresses);
    const warp::SteppedStates stepped{shape, array(projected), pointer<int64_t>(table)};
    const Tensor scratch = allocate(projected, {count * shape.heads, 2, shape.key_dim}, at::kFloat);
    const Tensor mixed = allocate(projected, {count, shape.value_width()}, at::kFloat);
    const auto values = [](const Weight& weight) { return pointer<float>(weight.value); };
    runner_->run(warp::StepStates{stepped, values(call.conv), values(call.conv_bias),
                                  values(call.log_rate), values(call.decay_bias), values(call.skip),
                                  pointer<float>(scratch), array(mixed)},
                 scratch.size(0));
    runner_->run(warp::StepHistories{stepped},
                 count * ceil_div(shape.channels(), warp::column_span));
    Tensor y = projected.new_empty(mixed.sizes());
    runner_->run(
        warp::GatedNorm{{shape, array(projected), array(mixed), array(call.norm.value), call.eps},
                        array(y)},
        mixed.numel() / shape.norm_group());
    return y;
  }

 private:
  SharedRunner runner_;
};

}  // namespace

std::shared_ptr<const RecurrentKernel> make_recurrent(SharedRunner runner) {
  return std::make_shared<Recurrent>(std::move(runner));
}

}  // namespace conclave::gpu
