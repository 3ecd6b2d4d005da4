#include "core/kernels/support/trace.h"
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

// Two projections, with the recurrent kernel between them.
class RecurrentLayer final : public Mixer {
 public:
  RecurrentLayer(const RecurrentSpec& spec, const std::string& prefix, const LayerContext& context)
      : spec_(spec),
        kernels_(context.kernels),
        activations_(
            at::device(context.parameters.device()).dtype(context.parameters.compute_type())),
        input_(context, prefix + "input", spec.bias),
        output_(context, prefix + "output", spec.bias),
        conv_(context.parameters.at(prefix + "conv")),
        conv_bias_(context.parameters.at_if(spec.conv_bias, prefix + "conv_bias")),
        log_rate_(context.parameters.at(prefix + "log_rate")),
        decay_bias_(context.parameters.at(prefix + "decay_bias")),
        skip_(context.parameters.at_if(!spec.shape.is_delta(), prefix + "skip")),
        norm_(context.parameters.at(prefix + "norm")) {}

  // `saved` is the projected input, then the kernel's output, then what that saves.
  Tensor forward(const Tensor& x, const Batch& batch, std::vector<Tensor>& saved) const override {
    const TraceRange range(Phase::attention);
    const Tensor projected = input_.forward(x);
    const RecurrentOutput result =
        kernels_.recurrent->forward(projected, call(batch.length(), batch.documents.get()));
    saved = {projected, result.output};
    saved.insert(saved.end(), result.saved.begin(), result.saved.end());
    return output_.forward(result.output);
  }

  Tensor backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                  const std::vector<Tensor>& saved, DeferredProducts* later) const override {
    const TraceRange range(Phase::attention);
    const RecurrentOutput result{saved[1], {saved.begin() + 2, saved.end()}};
    Tensor d_output;
    output_.backward(d_y, result.output, d_output, later);
    const Tensor d_projected = kernels_.recurrent->backward(
        d_output, saved[0], result, call(batch.length(), batch.documents.get()));
    Tensor d_x;
    input_.backward(d_projected, x, d_x, later);
    return d_x;
  }

  [[nodiscard]] std::unique_ptr<MixerState> new_state() const override {
    return std::make_unique<RememberedState>(blank_state(spec_.shape, activations_));
  }

  Tensor extend(const Tensor& x, MixerState& state) const override {
    const TraceRange range(Phase::attention);
    return output_.forward(kernels_.recurrent->extend(input_.forward(x), call(x.size(0), nullptr),
                                                      static_cast<RememberedState&>(state).state));
  }

 private:
  [[nodiscard]] RecurrentCall call(int64_t length, const DocumentLayout* documents) const {
    return {.shape = spec_.shape,
            .length = length,
            .documents = documents,
            .conv = conv_,
            .conv_bias = conv_bias_,
            .log_rate = log_rate_,
            .decay_bias = decay_bias_,
            .skip = skip_,
            .norm = norm_,
            .eps = static_cast<float>(spec_.norm_eps)};
  }

  RecurrentSpec spec_;
  const Kernels& kernels_;
  at::TensorOptions activations_;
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
