// The layer's hand-written backward pass, as one node of the caller's autograd graph.

#include <torch/csrc/autograd/custom_function.h>

#include "launch/job/log.h"
#include "launch/library/session.h"
#include "parallel/train/sharded_moe.h"

namespace conclave {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A trial needs the program `conclave`, so here CUTLASS is used only on request, and unchecked.
Hardware connect(Job& job, const Config& config) {
  if (config.parallel.pipeline != 1 || config.parallel.shard_weights) {
    reject("conclave::Moe is one layer with its own weights, and cannot be used with ",
           config.parallel.shard_weights ? "parallel.shard_weights" : "parallel.pipeline");
  }
  if (config.parallel.context != 1)
    reject("conclave::Moe sees no sequences, and cannot be used with parallel.context");
  if (config.moe.router_norm || config.moe.branch_norms) {
    reject("conclave::Moe never sees the residual stream, and so cannot be used with ",
           config.moe.router_norm ? "moe.router_norm" : "moe.branch_norms");
  }
  Hardware hardware = job.connect(config);
  if (hardware.shape.on_gpu && config.train.gpu_kernels == GpuKernels::cutlass) {
    if (!hardware.device->cutlass_runner())
      reject("train.gpu_kernels is cutlass, but this build has no CUTLASS");
    hardware.gpu.uses_cutlass.fill(true);
  }
  return hardware;
}

// The caller's optimizer updates `leaves`, fp32 copies of the learned parameters. Each forward pass
// copies them into the layer.
class Layer {
 public:
  Layer(Job& job, const Config& config)
      : config_(config), hardware_(connect(job, config)), moe_(config, hardware_.runtime(config)) {
    if (config.parallel.reproducible) {
      log::warn(
          "conclave::Moe ignores parallel.reproducible: its sums and its router noise depend on "
          "the number of ranks");
    }
    moe_.parameters().load(RandomWeights(moe_.catalogue(), config.seed));
    std::ranges::copy_if(moe_.catalogue(), std::back_inserter(learned_),
                         &ParameterInfo::is_learned);
    for (const ParameterInfo& info : learned_) {
      leaves.push_back(weight(info).value.to(at::kFloat, false, true).requires_grad_());
    }
  }

  // What a forward pass keeps for its backward pass.
  struct Call : torch::CustomClassHolder {
    std::shared_ptr<Layer> owner;
    Tensor step_key;
    Batch batch;
    MoeLayer::Saved saved;
  };

  [[nodiscard]] at::Device device() const { return hardware_.device->location(); }
  [[nodiscard]] int64_t width() const { return config_.model.emb_dim; }
  [[nodiscard]] std::vector<int64_t> experts() const { return moe_.experts(); }

  // Returns the output and the weighted router loss.
  variable_list forward(const Tensor& x, bool trains, Call& call) {
    for (size_t i = 0; i < leaves.size(); ++i) weight(learned_[i]).value.copy_(leaves[i]);
    call.batch.first_token = int64_t{hardware_.mesh.world->rank()} << 32;
    if (trains) {
      const uint64_t key = random_bits(random_key(config_.seed, RandomUse::step), ++calls_);
      call.step_key = allocate(x, {1}, at::kLong).fill_(static_cast<int64_t>(key));
      call.batch.step_key = pointer<int64_t>(call.step_key);
    }
    const Tensor y = moe_.layer().forward(in_compute_type(x.detach()), call.batch, call.saved);
    const Tensor& losses = call.saved.routing.losses;
    return {
        y.to(x.dtype(), false, true),
        losses.defined()
            ? losses[0].mul(config_.moe.balance_weight).add(losses[1], config_.moe.z_loss_weight)
            : allocate(x, {}, at::kFloat).zero_()};
  }

  // Returns the gradients of the input and of each leaf.
  variable_list backward(const Tensor& d_y, float d_loss, Call& call) const {
    call.batch.router_loss_scale = d_loss;
    variable_list gradients{
        moe_.layer().backward(in_compute_type(d_y), call.batch, call.saved).to(d_y.dtype())};
    for (const ParameterInfo& info : learned_) {
      const Tensor& sum = gradients.emplace_back(weight(info).grad.clone());
      weight(info).grad.zero_();
      if (sum.numel() > 0) moe_.runtime().replicas_of(info.kind)->all_reduce(sum)->wait();
    }
    if (const RouterState& state = moe_.layer().router_state(); state.needs_updates()) {
      const Tensor counts = allocate(d_y, {config_.moe.num_experts}, at::kDouble).zero_();
      if (d_y.size(0) > 0) counts.copy_(call.saved.routing.counts);
      hardware_.mesh.world->all_reduce(counts)->wait();
      state.update(counts, counts.any());
    }
    return gradients;
  }

  variable_list leaves;

 private:
  [[nodiscard]] const Weight& weight(const ParameterInfo& info) const {
    return moe_.parameters().at(info.name);
  }

  [[nodiscard]] Tensor in_compute_type(const Tensor& rows) const {
    return rows.to(moe_.runtime().compute_type).contiguous();
  }

  Config config_;
  Hardware hardware_;
  ShardedMoe moe_;
  Catalogue learned_;  // in the order of `leaves`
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
