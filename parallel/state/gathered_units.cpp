#include "parallel/state/gathered_units.h"

#include "core/kernels/support/gradients.h"
#include "core/kernels/support/trace.h"

namespace conclave {
namespace {

Tensor kept_slice(const Bucket& bucket, const Tensor& whole) {
  return whole.narrow(0, bucket.start, bucket.value.numel());
}

}  // namespace

std::vector<const Bucket*> GatheredUnits::sharded_buckets(int64_t unit) const {
  std::vector<const Bucket*> found;
  for (const Bucket& bucket :
       std::ranges::equal_range(parameters_.buckets(), unit, {}, &Bucket::unit)) {
    if (bucket.is_sharded()) found.push_back(&bucket);
  }
  return found;
}

void GatheredUnits::fetch(int64_t unit) {
  const TraceRange range(Phase::gradient_sync);
  for (const Bucket* bucket : sharded_buckets(unit)) {
    const Tensor whole = bucket->value.new_empty({bucket->size});
    kept_slice(*bucket, whole).copy_(bucket->value);
    weights_[unit].push_back({bucket, whole, runtime_.replicas_of(*bucket)->all_gather(whole)});
  }
}

void GatheredUnits::use(int64_t unit) {
  const TraceRange range(Phase::gradient_sync);
  for (const Whole& whole : weights_[unit]) {
    whole.transfer->wait();
    parameters_.bind(*whole.bucket, &Weight::value, whole.buffer);
  }
}

void GatheredUnits::release(int64_t unit) {
  for (const Whole& whole : std::exchange(weights_[unit], {}))
    parameters_.bind(*whole.bucket, &Weight::value, {});
}

void GatheredUnits::open_gradients(int64_t unit) {
  const TraceRange range(Phase::gradient_sync);
  for (const Bucket* bucket : sharded_buckets(unit)) {
    if (bucket->is_frozen) continue;
    gradients_[unit].push_back({bucket, bucket->grad.new_zeros({bucket->size})});
    parameters_.bind(*bucket, &Weight::grad, gradients_[unit].back().buffer);
  }
}

void GatheredUnits::close_gradients(int64_t unit) {
  finish_gradients();
  const TraceRange range(Phase::gradient_sync);
  summing_ = std::exchange(gradients_[unit], {});
  for (Whole& whole : summing_) {
    parameters_.bind(*whole.bucket, &Weight::grad, {});
    whole.transfer = start_summing(*runtime_.replicas_of(*whole.bucket), whole.buffer);
  }
}

void GatheredUnits::finish_gradients() {
  const TraceRange range(Phase::gradient_sync);
  for (const Whole& whole : std::exchange(summing_, {})) {
    whole.transfer->wait();
    const Tensor& sum = whole.bucket->grad.add_(kept_slice(*whole.bucket, whole.buffer));
    if (is_exact(sum)) sum.masked_fill_(sum.abs().ge(exact_limit), NAN);  // as the kernels do
  }
}

}  // namespace conclave
