#include "core/kernels/support/trace.h"
#include "core/model/layers/head_split.h"
#include "core/model/layers/mixer.h"
#include "core/model/layers/projection.h"
#include "core/model/layers/recurrent/recurrent_spec.h"

namespace conclave {
namespace {

// Every token is mixed into it, so none can be taken out again.
struct RememberedState final : MixerState {
  explicit RememberedState(RecurrentState blank) : state(std::move(blank)) {}
  bool rewind(int64_t /*length*/) override { return false; }

  RecurrentState state;
};

// The channels of the convolution that some heads read, in the kernel's order.
std::vector<Columns> channels_of(const RecurrentShape& shape, const HeadRange& heads,
                                 bool repeats_key = false) {
  const auto keys = [&](int64_t channel) {
    return Columns{channel + heads.first_key * shape.key_dim, heads.key_count * shape.key_dim,
                   repeats_key};
  };
  std::vector<Columns> parts{
      keys(shape.query_channel()),
      keys(shape.key_channel()),
      {shape.value_channel() + heads.first * shape.value_dim, heads.count * shape.value_dim}};
  std::ranges::sort(parts, {}, &Columns::first);
  return parts;
}

// Mamba's norm spans the heads of a key head, so those stay together.
HeadShape head_shape(const RecurrentShape& shape, bool repeatable) {
  const auto columns = [shape](const HeadRange& heads, bool repeats_key) {
    std::vector<Columns> parts = channels_of(shape, heads, repeats_key);
    for (Columns& part : parts) part.first += shape.channels_column();
    parts.push_back(
        {shape.gate_column() + heads.first * shape.value_dim, heads.count * shape.value_dim});
    if (shape.is_delta()) parts.push_back({shape.strength_column() + heads.first, heads.count});
    parts.push_back({shape.decay_column() + heads.first, heads.count});
    std::ranges::sort(parts, {}, &Columns::first);
    return parts;
  };
  return {.heads = shape.heads,
          .key_heads = shape.key_heads,
          .input_width = shape.projected_width(),
          .value_dim = shape.value_dim,
          .columns = columns,
          .may_split_keys = shape.is_delta() && !repeatable,
          .is_by_key = repeatable};
}

// Two projections, with the recurrent kernel between them.
class RecurrentLayer final : public Mixer {
 public:
  RecurrentLayer(const RecurrentSpec& spec, const std::string& prefix, const LayerContext& context)
      : spec_(spec),
        kernels_(context.kernels),
        activations_(
            at::device(context.parameters.device()).dtype(context.parameters.compute_type())),
        split_(head_shape(spec.shape, context.repeatable), context.ordinal),
        input_(context, prefix + "input", spec.bias),
        output_(context, prefix + "output", spec.bias),
        conv_(context.parameters.at(prefix + "conv")),
        conv_bias_(context.parameters.at_if(spec.conv_bias, prefix + "conv_bias")),
        log_rate_(context.parameters.at(prefix + "log_rate")),
        decay_bias_(context.parameters.at(prefix + "decay_bias")),
        skip_(context.parameters.at_if(!spec.shape.is_delta(), prefix + "skip")),
        norm_(context.parameters.at(prefix + "norm")) {}

  // `saved` is the heads' output, and then what the split saves. A share with no tokens only runs
  // its heads for the others.
  Tensor forward(const Tensor& x, const Batch& batch, std::vector<Tensor>& saved) const override {
    const TraceRange range(Phase::attention);
    const bool has_tokens = x.size(0) > 0;
    saved = {Tensor()};
    const Tensor output = split_.forward(
        has_tokens ? input_.forward(x) : x.new_empty({0, spec_.shape.projected_width()}), batch,
        saved, [&](const HeadRange& heads, const Tensor& projected) {
          RecurrentOutput result =
              kernels_.recurrent->forward(projected, call(heads, weights_of(heads), batch));
          result.saved.insert(result.saved.begin(), result.output);
          return result.saved;
        });
    saved[0] = output;
    return has_tokens ? output_.forward(output) : x;
  }

  Tensor backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                  const std::vector<Tensor>& saved, DeferredProducts* later) const override {
    const TraceRange range(Phase::attention);
    const bool has_tokens = d_y.size(0) > 0;
    Tensor d_output = has_tokens ? Tensor() : saved[0];
    if (has_tokens) output_.backward(d_y, saved[0], d_output, later);
    const Tensor d_projected =
        split_.backward(d_output, batch, std::span(saved).subspan(1),
                        [&](const HeadRange& heads, const Tensor& upstream, const Tensor& projected,
                            std::span<const Tensor> result) {
                          const SmallWeights weights = weights_of(heads);
                          Tensor gradient = kernels_.recurrent->backward(
                              upstream, projected, {result[0], {result.begin() + 1, result.end()}},
                              call(heads, weights, batch));
                          for (const WeightRows& rows : weights) rows.return_gradient();
                          return gradient;
                        });
    Tensor d_x = has_tokens ? Tensor() : d_y;
    if (has_tokens) input_.backward(d_projected, x, d_x, later);
    return d_x;
  }

  [[nodiscard]] bool takes_shares() const override { return true; }

  [[nodiscard]] std::unique_ptr<MixerState> new_state() const override {
    return std::make_unique<RememberedState>(blank_state(spec_.shape, activations_));
  }

  Tensor extend(const Tensor& x, MixerState& state) const override {
    const TraceRange range(Phase::attention);
    const HeadRange all{0, spec_.shape.heads, 0, spec_.shape.key_heads};
    return output_.forward(kernels_.recurrent->extend(input_.forward(x),
                                                      call(all, weights_of(all), {.inputs = x.t()}),
                                                      static_cast<RememberedState&>(state).state));
  }

 private:
  using SmallWeights = std::array<WeightRows, 6>;  // in the order of RecurrentCall

  [[nodiscard]] SmallWeights weights_of(const HeadRange& heads) const {
    const RecurrentShape& shape = spec_.shape;
    const std::vector<Columns> channels = channels_of(shape, heads);
    const std::vector<Columns> own{{heads.first, heads.count}};
    const Columns normed =
        shape.is_delta() ? Columns{0, shape.value_dim}
                         : Columns{heads.first * shape.value_dim, heads.count * shape.value_dim};
    return {{{conv_, channels},
             {conv_bias_, channels},
             {log_rate_, own},
             {decay_bias_, own},
             {skip_, own},
             {norm_, {normed}}}};
  }

  [[nodiscard]] RecurrentCall call(const HeadRange& heads, const SmallWeights& weights,
                                   const Batch& batch) const {
    RecurrentShape shape = spec_.shape;
    shape.heads = heads.count;
    shape.key_heads = heads.key_count;
    return {.shape = shape,
            .length = batch.length(),
            .documents = batch.documents.get(),
            .conv = weights[0].weight(),
            .conv_bias = weights[1].weight(),
            .log_rate = weights[2].weight(),
            .decay_bias = weights[3].weight(),
            .skip = weights[4].weight(),
            .norm = weights[5].weight(),
            .eps = static_cast<float>(spec_.norm_eps)};
  }

  RecurrentSpec spec_;
  const Kernels& kernels_;
  at::TensorOptions activations_;
  HeadSplit split_;
  Projection input_;
  Projection output_;
  const Weight& conv_;
  const Weight& conv_bias_;
  const Weight& log_rate_;
  const Weight& decay_bias_;
  const Weight& skip_;
  const Weight& norm_;
};

}  // namespace

std::unique_ptr<const Mixer> RecurrentSpec::make_layer(const std::string& prefix,
                                                       const LayerContext& context) const {
  return std::make_unique<RecurrentLayer>(*this, prefix, context);
}

}  // namespace conclave
