#include "parallel/sharded_optimizer.h"

#include "core/formats/checkpoint.h"
#include "core/kernels/trace.h"
#include "core/optim/schedule.h"

namespace conclave {

ShardedOptimizer::ShardedOptimizer(const OptimizerConfig& config, const Parameters& parameters,
                                   const Mesh& mesh, const AdamWKernel& kernel)
    : world_(mesh.world), kernel_(kernel) {
  for (const Bucket& bucket : parameters.buckets()) {
    if (bucket.value.numel() == 0) continue;  // no experts here, nor on this rank's replicas
    const auto& group = bucket.kind == ParameterKind::expert ? mesh.replicas : mesh.world;
    const int64_t size = bucket.value.numel() / group->size();
    const int64_t begin = group->rank() * size;
    const Tensor value = bucket.value.narrow(0, begin, size);
    const auto zeros = [&] { return bucket.grad.new_zeros({size}); };
    shards_.push_back({.bucket = bucket,
                       .group = group,
                       .spec = adamw_spec(config, bucket.kind != ParameterKind::vector),
                       .state = {.value = value,
                                 .grad = bucket.grad.narrow(0, begin, size),
                                 .master = value.scalar_type() == at::kFloat ? value : zeros(),
                                 .first_moment = zeros(),
                                 .second_moment = zeros()},
                       .segments = bucket.segments_in(begin, size)});
  }
}

void ShardedOptimizer::load_weights(const TensorSource& source) const {
  for (const Shard& shard : shards_) {
    read_segments(source, "", shard.segments, shard.state.master);
    shard.state.value.copy_(shard.state.master);
  }
  share_weights();
}

void ShardedOptimizer::load_moments(const TensorSource& source) const {
  for (const Shard& shard : shards_) {
    read_segments(source, first_moment_prefix, shard.segments, shard.state.first_moment);
    read_segments(source, second_moment_prefix, shard.segments, shard.state.second_moment);
  }
}

Tensor ShardedOptimizer::reduce_gradients() const {
  const TraceRange range("gradient sync");
  const Tensor squares = shards_.front().state.grad.new_zeros({}, at::kDouble);
  for (const Shard& shard : shards_) {
    shard.group->reduce_scatter(shard.bucket.grad)->wait();
    squares.add_(kernel_.squared_norm(shard.state.grad));
  }
  world_->all_reduce(squares)->wait();
  return squares.sqrt().to(at::kFloat);
}

void ShardedOptimizer::update(const Tensor& step, const Tensor& norm) const {
  const TraceRange range("optimizer");
  for (const Shard& shard : shards_) {
    kernel_.update(shard.state, shard.spec, step, norm);
    // The kernel has zeroed this rank's part of the gradient.
    const int64_t size = shard.state.grad.numel();
    shard.bucket.grad.slice(0, 0, shard.group->rank() * size).zero_();
    shard.bucket.grad.slice(0, (shard.group->rank() + 1) * size).zero_();
  }
  share_weights();
}

void ShardedOptimizer::share_weights() const {
  for (const Shard& shard : shards_) shard.group->all_gather(shard.bucket.value)->wait();
}

}  // namespace conclave
