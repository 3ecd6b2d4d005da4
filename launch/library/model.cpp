#include "launch/library/session.h"
#include "launch/run/adapter_base.h"
#include "launch/run/inference_model.h"
#include "launch/run/stored_model.h"
#include "parallel/train/evaluation.h"

namespace conclave {
namespace {

WeightsFor weights_of(const Job& job, const Config& config) {
  if (config.lora.is_on())
    reject("conclave::Model takes no lora.rank; name a LoRA run in train.init_from");
  if (config.parallel.pipeline != 1)
    reject("conclave::Model has no stages; set parallel.pipeline to 1");
  if (config.parallel.context != 1)
    reject("conclave::Model takes whole sequences; set parallel.context to 1");
  if (config.train.init_from.empty()) {
    return [](const Config& wanted) {
      return std::make_shared<RandomWeights>(initial_weights(wanted));
    };
  }
  const StoredModel base = with_adapters_merged(open_model(job, config.train.init_from));
  check_same_model(config, base.config, base.path.string(), base.origin);
  return base.weights;
}

}  // namespace

struct Model::State {
  State(Session owner, const Config& config)
      : session(std::move(owner)),
        loaded(session.state_->job, config, weights_of(session.state_->job, config)) {}

  Session session;
  InferenceModel loaded;
};

Model::Model(const Session& session, const std::string& config_file,
             const std::vector<std::string>& overrides)
    : state_(std::make_shared<State>(session, session.state_->configure(config_file, overrides))) {}

Tensor Model::logits(const Tensor& tokens) const {
  const ModelConfig& model = state_->loaded.model.spec().model;
  if (tokens.dim() != 2 || tokens.is_floating_point() || tokens.size(1) < 1 ||
      tokens.size(1) > model.context_length) {
    reject("tokens must be integers of shape [sequences, 1 to ", model.context_length,
           "], but they are ", tokens.dtype(), " ", tokens.sizes());
  }
  if (tokens.numel() > 0 &&
      (tokens.min().item<int64_t>() < 0 || tokens.max().item<int64_t>() >= model.vocab_size)) {
    reject("tokens must be from 0 to ", model.vocab_size - 1);
  }
  const Tensor inputs =
      tokens.to(state_->loaded.hardware.device->location(), at::kInt).contiguous();
  return all_logits(state_->loaded.model, inputs)
      .view({tokens.size(0), tokens.size(1), model.vocab_size});
}

}  // namespace conclave
