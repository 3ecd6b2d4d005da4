#include "parallel/state/parameter_store.h"

#include "core/formats/checkpoint.h"
#include "core/kernels/support/gradients.h"
#include "core/kernels/support/trace.h"
#include "core/optim/lr_schedule.h"
#include "parallel/experts/expert_move.h"

namespace conclave {

ShardedOptimizer::ShardedOptimizer(const OptimizerConfig& config, const Parameters& parameters,
                                   const Mesh& mesh, const AdamWKernel& kernel)
    : config_(config), mesh_(mesh), kernel_(kernel) {
  for (const Bucket& bucket : parameters.buckets()) {
    if (bucket.value.numel() > 0) shards_.push_back(make_shard(bucket));
  }
}

ShardedOptimizer::Shard ShardedOptimizer::make_shard(const Bucket& bucket) const {
  const auto& group = bucket.kind == ParameterKind::expert ? mesh_.replicas : mesh_.world;
  const int64_t size = bucket.value.numel() / group->size();
  const int64_t begin = group->rank() * size;
  const Tensor value = bucket.value.narrow(0, begin, size);
  const auto zeros = [&] { return bucket.grad.new_zeros({size}, at::kFloat); };
  return {.bucket = bucket,
          .group = group,
          .spec = adamw_spec(config_, bucket.kind != ParameterKind::vector),
          .state = {.value = value,
                    .grad = bucket.grad.narrow(0, begin, size),
                    .master = value.scalar_type() == at::kFloat ? value : zeros(),
                    .first_moment = zeros(),
                    .second_moment = zeros()},
          .segments = bucket.segments_in(begin, size)};
}

void ShardedOptimizer::load_weights(const TensorSource& source) {
  for (const Shard& shard : shards_) {
    read_segments(source, "", shard.segments, shard.state.master);
    shard.state.value.copy_(shard.state.master);
  }
  fetched_ = 0;
  gather_weights();
}

void ShardedOptimizer::load_moments(const TensorSource& source) const {
  for (const Shard& shard : shards_) {
    read_segments(source, first_moment_prefix, shard.segments, shard.state.first_moment);
    read_segments(source, second_moment_prefix, shard.segments, shard.state.second_moment);
  }
}

void ShardedOptimizer::start_reduction(int64_t unit) {
  const TraceRange range(Phase::gradient_sync);
  for (auto shard = shards_.rbegin() + std::ssize(reductions_);
       shard != shards_.rend() && shard->bucket.unit >= unit; ++shard) {
    const Tensor& grad = shard->bucket.grad;
    // The kernels' limit keeps the sum over a few ranks exact. More ranks need a lower one.
    const double limit = exact_capacity / shard->group->size();
    if (is_exact(grad) && limit < exact_limit) grad.masked_fill_(grad.abs().ge(limit), NAN);
    reductions_.push_back(shard->group->reduce_scatter(grad));
  }
}

Tensor ShardedOptimizer::reduce_gradients(const Tensor& loss) {
  start_reduction(0);
  const TraceRange range(Phase::gradient_sync);
  Tensor squares = loss.to(at::kDouble).mul(0);
  auto shard = shards_.rbegin();
  for (const Pending& reduction : std::exchange(reductions_, {})) {
    reduction->wait();
    squares = squares.add(kernel_.squared_norm((shard++)->state.grad));
  }
  mesh_.world->all_reduce(squares)->wait();
  const Tensor norm = squares.sum().sqrt().to(at::kFloat);
  return is_exact(shards_[0].state.grad) ? norm.masked_fill(norm.ge(exact_limit), NAN) : norm;
}

void ShardedOptimizer::update(const Tensor& step, const Tensor& norm) {
  const TraceRange range(Phase::optimizer);
  fetched_ = 0;
  for (const Shard& shard : shards_) {
    // The forward pass cannot start without unit 0, so that travels while the rest is updated.
    if (shard.bucket.unit > 0) start_gathering(0);
    kernel_.update(shard.state, shard.spec, step, norm);
    // The kernel has zeroed this rank's part of the gradient.
    const int64_t size = shard.state.grad.numel();
    shard.bucket.grad.slice(0, 0, shard.group->rank() * size).zero_();
    shard.bucket.grad.slice(0, (shard.group->rank() + 1) * size).zero_();
  }
  finish_gathering(0);
}

void ShardedOptimizer::start_gathering(int64_t unit) {
  for (size_t next = fetched_ + gatherings_.size();
       next < shards_.size() && shards_[next].bucket.unit <= unit; ++next) {
    gatherings_.push_back(shards_[next].group->all_gather(shards_[next].bucket.value));
  }
}

void ShardedOptimizer::gather_weights(int64_t unit) {
  const TraceRange range(Phase::gradient_sync);
  start_gathering(unit + 1);
  finish_gathering(unit);
}

void ShardedOptimizer::finish_gathering(int64_t unit) {
  for (; fetched_ < shards_.size() && shards_[fetched_].bucket.unit <= unit; ++fetched_) {
    gatherings_.front()->wait();
    gatherings_.pop_front();
  }
}

void ShardedOptimizer::move_experts(const Bucket& fresh, const Placement& before,
                                    const Placement& after) {
  gather_weights();
  Shard& old = *std::ranges::find_if(shards_, [&](const Shard& shard) {
    return shard.bucket.unit == fresh.unit && shard.bucket.kind == fresh.kind;
  });
  const Shard moved = make_shard(fresh);
  const ExpertMove move(*mesh_.expert_group, before, after);
  const int64_t replicas = old.group->size();
  const auto own_part = [&](const Tensor& whole) {
    return whole.view({replicas, -1})[old.group->rank()];
  };
  for (const auto state :
       {&AdamWShard::master, &AdamWShard::first_moment, &AdamWShard::second_moment}) {
    const Tensor source = (old.state.*state).repeat({replicas});
    old.group->all_gather(source)->wait();
    const Tensor target = source.new_zeros(fresh.value.sizes());
    for (size_t i = 0; i < fresh.views.size(); ++i) {
      move.carry(old.bucket.views[i].in(source), fresh.views[i].in(target));
    }
    (moved.state.*state).copy_(own_part(target));
    if (state == &AdamWShard::master) fresh.value.copy_(target);
  }
  old = moved;
}

}  // namespace conclave
