#include <ATen/ops/cat.h>

#include "core/kernels/support/trace.h"
#include "core/model/layers/head_split.h"
#include "core/model/layers/mixer.h"
#include "core/model/layers/projection.h"
#include "core/model/layers/recurrent/recurrent_spec.h"

namespace conclave {
namespace {

RecurrentState copy_of(const RecurrentState& state) {
  return {state.history.clone(), state.memory.clone()};
}

// Every token is mixed into it, so none can be taken out again.
struct RememberedState final : MixerState {
  explicit RememberedState(RecurrentState blank) : state(std::move(blank)) {}
  bool rewind(int64_t /*length*/) override { return false; }

  [[nodiscard]] std::unique_ptr<MixerState> fork() const override {
    return std::make_unique<RememberedState>(*this);
  }

  // For writing: no fork shares it.
  const RecurrentState& own() {
    if (state.memory.use_count() > 1) state = copy_of(state);
    return state;
  }

  RecurrentState state;
  Tensor pending;  // in exact generation: the projected rows since `state`, fewer than scan_chunk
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
        generates_exactly_(context.generates_exactly()),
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

  // The single tokens at the batch's end take one call together.
  Tensor extend(const Tensor& x, const Batch& batch,
                std::span<const MixerRun> runs) const override {
    const TraceRange range(Phase::attention);
    const HeadRange all{0, spec_.shape.heads, 0, spec_.shape.key_heads};
    const SmallWeights weights = weights_of(all);
    RecurrentCall one = call(all, weights, batch);
    one.documents = nullptr;
    one.length = 1;
    const Tensor projected = input_.forward(x);
    std::vector<Tensor> outputs;
    std::vector<RecurrentState> stepped;
    int64_t first = 0;
    for (size_t i = 0; i < runs.size(); ++i) {
      auto& state = static_cast<RememberedState&>(*runs[i].state);
      if (!generates_exactly_ &&
          std::cmp_equal(x.size(0) - first, runs.size() - i + stepped.size())) {
        stepped.push_back(state.own());
        continue;
      }
      const Tensor rows = projected.narrow(0, first, runs[i].count);
      outputs.push_back(generates_exactly_ ? replay(rows, one, state)
                                           : scan(rows, one, state.own()));
      first += runs[i].count;
    }
    if (!stepped.empty())
      outputs.push_back(
          kernels_.recurrent->step(projected.slice(0, first), one, stepped, *batch.device));
    return output_.forward(outputs.size() == 1 ? outputs[0] : at::cat(outputs));
  }

 private:
  [[nodiscard]] Tensor scan(const Tensor& rows, RecurrentCall call,
                            const RecurrentState& state) const {
    call.length = rows.size(0);
    call.is_chunked = generates_exactly_;
    return kernels_.recurrent->extend(rows, call, state);
  }

  // Training scans whole chunks, so the state moves on only by those, and the tokens after the last
  // are scanned again each time.
  [[nodiscard]] Tensor replay(const Tensor& fresh, const RecurrentCall& call,
                              RememberedState& state) const {
    const Tensor rows = state.pending.defined() ? at::cat({state.pending, fresh}) : fresh;
    const int64_t whole = rows.size(0) / scan_chunk * scan_chunk;
    state.pending = rows.slice(0, whole).clone();
    std::vector<Tensor> outputs;
    if (whole > 0) outputs.push_back(scan(rows.slice(0, 0, whole), call, state.own()));
    if (whole < rows.size(0)) outputs.push_back(scan(state.pending, call, copy_of(state.state)));
    return at::cat(outputs).slice(0, -fresh.size(0));
  }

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
  bool generates_exactly_;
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
