#include "launch/library/session.h"
#include "launch/run/stored_model.h"
#include "parallel/train/sharded_model.h"

namespace conclave {

struct Model::State {
  State(Session owner, const Config& resolved)
      : session(std::move(owner)), config(resolved), hardware(session.state_->job.connect(config)) {
    config.train.precision = hardware.precision;
    model.emplace(config, hardware.mesh, *hardware.device, ShardedModel::Use::inference);
  }

  Session session;
  Config config;
  Hardware hardware;
  std::optional<ShardedModel> model;
};

Model::Model(const Session& session, const std::string& config_file,
             const std::vector<std::string>& overrides)
    : state_(std::make_shared<State>(session, session.state_->configure(config_file, overrides))) {
  const Config& config = state_->config;
  const Parameters& parameters = state_->model->parameters();
  if (config.train.init_from.empty()) {
    parameters.load(RandomWeights(list_parameters(config.model, config.moe), config.seed));
    return;
  }
  const StoredModel base = open_model(session.state_->job, config.train.init_from);
  check_same_model(config, base.config, base.path.string(), base.origin);
  parameters.load(*base.weights(config));
}

Tensor Model::logits(const Tensor& tokens) const {
  const ModelConfig& model = state_->config.model;
  if (tokens.dim() != 2 || tokens.is_floating_point() || tokens.size(1) < 1 ||
      tokens.size(1) > model.context_length) {
    reject("tokens must be integers of shape [sequences, 1 to ", model.context_length,
           "], but they are ", tokens.dtype(), " ", tokens.sizes());
  }
  if (tokens.numel() > 0 &&
      (tokens.min().item<int64_t>() < 0 || tokens.max().item<int64_t>() >= model.vocab_size)) {
    reject("tokens must be from 0 to ", model.vocab_size - 1);
  }
  const Tensor inputs = tokens.to(state_->hardware.device->location(), at::kInt).contiguous();
  return state_->model->transformer().logits(inputs).view(
      {tokens.size(0), tokens.size(1), model.vocab_size});
}

}  // namespace conclave
