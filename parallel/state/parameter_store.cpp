#include "parallel/state/parameter_store.h"

#include "core/kernels/support/gradients.h"
#include "core/kernels/support/trace.h"
#include "parallel/experts/expert_move.h"

namespace conclave {

ParameterStore::ParameterStore(const Parameters& parameters, const Runtime& runtime,
                               const Optimizer& optimizer)
    : parameters_(parameters), runtime_(runtime), optimizer_(optimizer) {
  for (const Bucket& bucket : parameters.buckets()) {
    if (!bucket.is_frozen && bucket.value.numel() > 0) shards_.push_back(make_shard(bucket));
  }
}

Shard ParameterStore::make_shard(const Bucket& bucket) const {
  const auto& group = runtime_.replicas_of(bucket.kind);
  const int64_t size = bucket.value.numel() / group->size();
  const int64_t begin = group->rank() * size;
  const Tensor value = bucket.value.narrow(0, begin, size);
  const auto zeros = [&] { return value.new_zeros({size}, at::kFloat); };
  Shard shard{.bucket = bucket,
              .group = group,
              .value = value,
              .grad = bucket.grad.narrow(0, begin, size),
              .master = value.scalar_type() == at::kFloat ? value : zeros(),
              .segments = bucket.segments_in(begin, size)};
  shard.state.resize(optimizer_.state_prefixes(bucket.kind).size());
  std::ranges::generate(shard.state, zeros);
  return shard;
}

std::vector<StoredState> ParameterStore::stored_state(const Shard& shard) const {
  std::vector<StoredState> stored{{"", shard.master}};
  auto state = shard.state.begin();
  for (const char* prefix : optimizer_.state_prefixes(shard.bucket.kind)) {
    stored.push_back({prefix, *state++});
  }
  return stored;
}

int64_t ParameterStore::bytes() const {
  size_t bytes = 0;
  for (const Bucket& bucket : parameters_.buckets())
    bytes += bucket.is_frozen ? bucket.value.nbytes() : 0;
  for (const Shard& shard : shards_) {
    bytes += shard.bucket.value.nbytes() + shard.bucket.grad.nbytes();
    if (!shard.master.is_same(shard.value)) bytes += shard.master.nbytes();
    for (const Tensor& state : shard.state) bytes += state.nbytes();
  }
  return static_cast<int64_t>(bytes);
}

void ParameterStore::load_weights(const TensorSource& source) {
  for (const Shard& shard : shards_) {
    read_segments(source, "", shard.segments, shard.master);
    shard.value.copy_(shard.master);
  }
  gathered_ = 0;
  gather();
}

void ParameterStore::load_optimizer_state(const TensorSource& source) const {
  for (const Shard& shard : shards_) {
    for (const auto& [prefix, tensor] : stored_state(shard)) {
      if (!prefix.empty()) read_segments(source, prefix, shard.segments, tensor);
    }
  }
}

void ParameterStore::start_reduction(int64_t unit) {
  const TraceRange range(Phase::gradient_sync);
  for (auto shard = shards_.rbegin() + std::ssize(reductions_);
       shard != shards_.rend() && shard->bucket.unit >= unit; ++shard) {
    const Tensor& grad = shard->bucket.grad;
    // The kernels keep exact gradients below `exact_limit`, so that a sum over a few ranks stays
    // exact. More ranks need a lower limit, and a value past it becomes NaN, which skips the step.
    const double limit = exact_capacity / shard->group->size();
    if (is_exact(grad) && limit < exact_limit) grad.masked_fill_(grad.abs().ge(limit), NAN);
    reductions_.push_back(shard->group->reduce_scatter(grad));
  }
}

Tensor ParameterStore::finish_reduction(const Tensor& loss) {
  start_reduction(0);
  const TraceRange range(Phase::gradient_sync);
  Tensor squares = loss.to(at::kDouble).mul(0);  // zero, or NaN if the loss is not finite
  // A rank may have no shard, and its sum must have the others' shape all the same.
  if (runtime_.reproducible) squares = squares.repeat({std::ssize(square_units)});
  auto shard = shards_.rbegin();
  for (const Pending& reduction : std::exchange(reductions_, {})) {
    reduction->wait();
    squares = squares.add(runtime_.kernels.adamw->squared_norm((shard++)->grad));
  }
  runtime_.mesh.world->all_reduce(squares)->wait();
  const Tensor norm = squares.sum().sqrt().to(at::kFloat);
  return runtime_.reproducible ? norm.masked_fill(norm.ge(exact_limit), NAN) : norm;
}

void ParameterStore::update(const Tensor& norm) {
  const TraceRange range(Phase::optimizer);
  gathered_ = 0;
  for (const Shard& shard : shards_) {
    // The next forward pass needs unit 0 first, so it is gathered while the rest is updated.
    if (shard.bucket.unit > 0) start_gathering(0);
    optimizer_.update(shard, norm);
    // The optimizer has zeroed this rank's slice of the gradient, but not the other ranks' slices.
    const int64_t size = shard.grad.numel();
    shard.bucket.grad.slice(0, 0, shard.group->rank() * size).zero_();
    shard.bucket.grad.slice(0, (shard.group->rank() + 1) * size).zero_();
  }
  finish_gathering(0);
}

void ParameterStore::start_gathering(int64_t unit) {
  for (size_t next = gathered_ + gatherings_.size();
       next < shards_.size() && shards_[next].bucket.unit <= unit; ++next) {
    gatherings_.push_back(shards_[next].group->all_gather(shards_[next].bucket.value));
  }
}

void ParameterStore::gather(int64_t unit) {
  const TraceRange range(Phase::gradient_sync);
  start_gathering(unit + 1);
  finish_gathering(unit);
}

void ParameterStore::finish_gathering(int64_t unit) {
  for (; gathered_ < shards_.size() && shards_[gathered_].bucket.unit <= unit; ++gathered_) {
    gatherings_.front()->wait();
    gatherings_.pop_front();
  }
}

void ParameterStore::move_experts(const Bucket& stale, const Bucket& fresh, const Placement& before,
                                  const Placement& after) {
  gather();
  const ExpertMove move(*runtime_.mesh.expert_group, before, after);
  if (fresh.is_frozen) {
    for (size_t view = 0; view < fresh.views.size(); ++view) {
      move.carry(stale.views[view].in(stale.value), fresh.views[view].in(fresh.value));
    }
    return;
  }
  Shard& old = *std::ranges::find_if(shards_, [&](const Shard& shard) {
    return shard.bucket.unit == fresh.unit && shard.bucket.kind == fresh.kind;
  });
  const Shard moved = make_shard(fresh);
  const int64_t replicas = old.group->size();
  const auto own_part = [&](const Tensor& whole) {
    return whole.view({replicas, -1})[old.group->rank()];
  };
  // Each tensor is gathered from the replicas, moved by whole experts, and cut into shards again.
  const std::vector<StoredState> old_state = stored_state(old);
  const std::vector<StoredState> new_state = stored_state(moved);
  for (size_t i = 0; i < old_state.size(); ++i) {
    const Tensor source = old_state[i].tensor.repeat({replicas});
    old.group->all_gather(source)->wait();
    const Tensor target = source.new_zeros(fresh.value.sizes());
    for (size_t view = 0; view < fresh.views.size(); ++view) {
      move.carry(old.bucket.views[view].in(source), fresh.views[view].in(target));
    }
    new_state[i].tensor.copy_(own_part(target));
    if (old_state[i].prefix.empty()) fresh.value.copy_(target);
  }
  old = moved;
}

}  // namespace conclave
