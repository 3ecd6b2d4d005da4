#include "parallel/sharded_model.h"

#include <ATen/ops/empty.h>

#include "parallel/all_to_all_dispatcher.h"

namespace conclave {

ShardedModel::ShardedModel(const Config& config, const Mesh& mesh, const Device& device, Use use)
    : config_(config),
      mesh_(mesh),
      device_(device),
      kernels_(device.kernels(config.train.kernels)),
      parameters_(list_parameters(config.model, config.moe),
                  {.device = device.location(),
                   .compute_type = device.compute_type(config.train.precision),
                   .experts = mesh.local_experts(),
                   .trainable = use == Use::training,
                   .divisible_by = mesh.world->size()}),
      dispatcher_(make_dispatcher(mesh, kernels_.rows, device.location())),
      transformer_(config, parameters_, kernels_, *dispatcher_) {}

Evaluation ShardedModel::evaluate(const Sequences& data) const {
  Communicator& world = *mesh_.world;
  const Totals totals(config_.model.num_layers, config_.moe.num_experts, device_.location());
  for (const MicroBatch& batch : share_of_batch(data.per_epoch(), config_.train.micro_batch_size,
                                                world.rank(), world.size())) {
    const Tensor tokens = at::empty({batch.size, data.length() + 1}, at::kInt);
    data.read(batch.first, batch.size, pointer<int32_t>(tokens));
    transformer_.evaluate(tokens.to(device_.location()), totals);
  }
  world.all_reduce(totals.all)->wait();
  const int64_t tokens = data.per_epoch() * data.length();
  return {totals.cross_entropy.item<double>() / static_cast<double>(tokens), tokens,
          read_expert_tokens(totals)};
}

std::vector<std::vector<int64_t>> read_expert_tokens(const Totals& totals) {
  std::vector<std::vector<int64_t>> layers;
  for (const Tensor& counts : totals.expert_tokens.to(at::kCPU, at::kLong).unbind()) {
    layers.emplace_back(pointer<int64_t>(counts), pointer<int64_t>(counts) + counts.numel());
  }
  return layers;
}

}  // namespace conclave
