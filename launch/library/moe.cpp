// The layer's hand-written backward pass, as one node of the caller's autograd graph.

#include <torch/csrc/autograd/custom_function.h>

#include "core/model/layers/moe_layer.h"
#include "launch/library/session.h"
#include "parallel/experts/all_to_all_dispatcher.h"

namespace conclave {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

class Layer {
 public:
  Layer(Job& job, const Config& config)
      : config_(config),
        hardware_(job.connect(config)),
        placement_(config.moe.num_experts, hardware_.mesh.expert_group->size()),
        catalogue_(moe_parameters(config)),
        parameters_(
            catalogue_,
            {device(), hardware_.device->compute_type(hardware_.precision), {experts()}, true}),
        kernels_(hardware_.device->kernels(config.train.kernels)),
        layer_(config.moe, parameters_, 0, kernels_,
               make_dispatcher(hardware_.mesh, placement_, kernels_.rows, device(), false)) {
    const RandomWeights initial(catalogue_, config.seed);
    parameters_.load(initial);
    std::erase_if(catalogue_, std::not_fn(&ParameterInfo::is_learned));
    for (const ParameterInfo& info : catalogue_) {
      leaves.push_back(parameters_[info.name].value.to(at::kFloat, false, true).requires_grad_());
    }
  }

  struct Call : torch::CustomClassHolder {
    std::shared_ptr<Layer> owner;
    Tensor step_key;
    Pass pass;
    MoeLayer::Saved tape;
  };

  [[nodiscard]] at::Device device() const { return hardware_.device->location(); }
  [[nodiscard]] int64_t width() const { return config_.model.emb_dim; }
  [[nodiscard]] std::vector<int64_t> experts() const {
    return placement_.experts_of(hardware_.mesh.expert_group->rank());
  }

  variable_list forward(const Tensor& x, bool trains, Call& call) {
    for (size_t i = 0; i < leaves.size(); ++i)
      parameters_[catalogue_[i].name].value.copy_(leaves[i]);
    call.pass = {.length = x.size(0), .first_token = int64_t{hardware_.mesh.world->rank()} << 32};
    if (trains) {
      const uint64_t key = random_bits(random_key(config_.seed, RandomUse::step), ++calls_);
      call.step_key = allocate(x, {1}, at::kLong).fill_(static_cast<int64_t>(key));
      call.pass.step_key = pointer<int64_t>(call.step_key);
    }
    const Tensor y =
        layer_.forward(x.detach().to(compute_type()).contiguous(), call.pass, call.tape);
    const Tensor& losses = call.tape.routing.losses;
    return {
        y.to(x.dtype(), false, true),
        losses.defined()
            ? losses[0].mul(config_.moe.balance_weight).add(losses[1], config_.moe.z_loss_weight)
            : allocate(x, {}, at::kFloat).zero_()};
  }

  // The gradients of the input and of each leaf.
  variable_list backward(const Tensor& d_y, float d_loss, Call& call) const {
    call.pass.layer_loss_share = d_loss;
    variable_list gradients{
        layer_.backward(d_y.to(compute_type()).contiguous(), call.pass, call.tape).to(d_y.dtype())};
    const Mesh& mesh = hardware_.mesh;
    for (const ParameterInfo& info : catalogue_) {
      const Tensor& sum = gradients.emplace_back(parameters_[info.name].grad.clone());
      parameters_[info.name].grad.zero_();
      if (sum.numel() > 0)
        (info.kind == ParameterKind::expert ? mesh.replicas : mesh.world)->all_reduce(sum)->wait();
    }
    if (const RouterState state(parameters_, 0); state.exists()) {
      const Tensor counts = allocate(d_y, {config_.moe.num_experts}, at::kDouble).zero_();
      if (d_y.size(0) > 0) counts.copy_(call.tape.routing.counts);
      mesh.world->all_reduce(counts)->wait();
      state.update(counts, config_.moe.bias_rate, counts.any());
    }
    return gradients;
  }

  variable_list leaves;

 private:
  static Catalogue moe_parameters(const Config& config) {
    Catalogue all = list_parameters(config.model, config.moe);
    std::erase_if(
        all, [](const ParameterInfo& info) { return !info.name.starts_with("layers.0.moe."); });
    return all;
  }

  [[nodiscard]] at::ScalarType compute_type() const {
    return hardware_.device->compute_type(hardware_.precision);
  }

  Config config_;
  Hardware hardware_;
  Placement placement_;
  Catalogue catalogue_;  // of the leaves, once they are made
  Parameters parameters_;
  Kernels kernels_;
  MoeLayer layer_;
  int64_t calls_ = 0;
};

struct MoeFunction : torch::autograd::Function<MoeFunction> {
  static variable_list forward(AutogradContext* context, const Tensor& x, at::TensorList /*leaves*/,
                               const std::shared_ptr<Layer>& layer, bool trains) {
    const auto call = c10::make_intrusive<Layer::Call>();
    call->owner = layer;
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return layer->forward(x, trains, *call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_outputs) {
    const c10::IValue saved = std::exchange(context->saved_data["call"], {});
    if (saved.isNone()) fail("conclave::Moe takes one backward pass for each forward pass");
    const auto call = c10::static_intrusive_pointer_cast<Layer::Call>(saved.toCapsule());
    variable_list gradients =
        call->owner->backward(d_outputs[0], d_outputs[1].item<float>(), *call);
    gradients.resize(gradients.size() + 2);  // the last two arguments have none
    return gradients;
  }
};

}  // namespace

struct Moe::State {
  State(Session owner, const Config& config)
      : session(std::move(owner)), layer(session.state_->job, config) {}

  Session session;
  Layer layer;
};

Moe::Moe(const Session& session, const std::string& config_file,
         const std::vector<std::string>& overrides)
    : state_(std::make_shared<State>(session, session.state_->configure(config_file, overrides))) {}

Moe::Output Moe::forward(const Tensor& x) const {
  Layer& layer = state_->layer;
  if (x.dim() < 1 || x.size(-1) != layer.width() || !x.is_floating_point() ||
      x.device() != layer.device()) {
    reject("x must be floating-point [..., ", layer.width(), "] on ", layer.device(),
           ", but it is ", x.dtype(), " ", x.sizes(), " on ", x.device());
  }
  const variable_list outputs =
      MoeFunction::apply(x.reshape({-1, layer.width()}), at::TensorList(layer.leaves),
                         std::shared_ptr<Layer>(state_, &layer), at::GradMode::is_enabled());
  return {outputs[0].view(x.sizes()), outputs[1]};
}

std::vector<Tensor> Moe::parameters() const { return state_->layer.leaves; }
std::vector<int64_t> Moe::experts() const { return state_->layer.experts(); }
at::Device Moe::device() const { return state_->layer.device(); }

}  // namespace conclave
