#include "parallel/train/sharded_moe.h"

#include "core/model/spec.h"
#include "parallel/experts/all_to_all_dispatcher.h"

namespace conclave {
namespace {

Catalogue parameters_of(const MoeSpec& spec) {
  Catalogue catalogue;
  spec.declare({catalogue, BlockNames(0).feed_forward, layer_unit(0)});
  return catalogue;
}

}  // namespace

ShardedMoe::ShardedMoe(const Config& config, const Runtime& runtime)
    : spec_{config.moe, config.model.emb_dim, config.model.norm_eps},
      runtime_(runtime),
      placement_(spec_.num_experts, runtime.mesh.expert_group->size()),
      catalogue_(parameters_of(spec_)),
      parameters_(catalogue_, {.device = runtime.device.location(),
                               .compute_type = runtime.compute_type,
                               .experts = {experts()},
                               .trainable = true}),
      dispatchers_{make_dispatcher(runtime, placement_)},
      layer_(with_kernels(runtime_.kernels)) {}

std::vector<int64_t> ShardedMoe::experts() const {
  return placement_.experts_of(runtime_.mesh.expert_group->rank());
}

MoeLayer ShardedMoe::with_kernels(const Kernels& kernels) const {
  return {spec_, 0, BlockNames(0).feed_forward, {parameters_, kernels, dispatchers_}};
}

}  // namespace conclave
