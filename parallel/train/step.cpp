// One training step. Nothing in it waits for the device, apart from the sizes of all-to-alls.

#include "core/kernels/support/fallback.h"
#include "core/kernels/support/trace.h"
#include "parallel/train/run_schedule.h"
#include "parallel/train/trainer.h"

namespace conclave {

void Trainer::step(const Rollouts* rollouts) {
  const TraceRange range(Phase::step);
  begin_step(rollouts);
  run_on_device([this] {
    forward_and_backward();
    apply_gradients();
  });
}

// Uploads everything that changes from one step to the next.
void Trainer::begin_step(const Rollouts* rollouts) {
  ++progress_.step;
  if (rollouts) {
    loader_.load(progress_.step, *rollouts);
    schedule_ = model_.schedule(std::ssize(loader_.micro_batches()), /*is_training=*/true);
  } else {
    loader_.load(progress_.step, progress_.sequences);
  }
  progress_.sequences += config_.train.batch_size;
  const int64_t inputs = loader_.step_tokens().inputs;
  progress_.unfilled +=
      config_.train.batch_size * config_.sequence_length() - (rollouts ? 0 : inputs);
  progress_.sampled += rollouts ? inputs : 0;
  if (guides_.teacher || config_.uses_reference()) {
    store_.gather();
    consult_guides(guides_, model_, loader_.documents(), loader_.micro_batches());
  }
  optimizer_.begin_step(progress_.step);
}

// PyTorch's `model(batch).backward()` for each micro-batch, and then the gradients' sum over ranks.
void Trainer::forward_and_backward() {
  totals_.all.zero_();
  model_.servers().begin_step();
  run_schedule(schedule_, model_, loader_.micro_batches(),
               {.totals = &totals_, .objective = objective_.get(), .store = &store_});
  model_.servers().end_step();
  // If any total is not finite, neither is the norm, and the update is skipped.
  grad_norm_.copy_(store_.finish_reduction(totals_.all.sum()));
}

void Trainer::apply_gradients() {
  store_.update(grad_norm_);
  if (!config_.parallel.overlap) store_.gather();
  const Tensor skipped = grad_norm_.isfinite().logical_not();
  skips_.add_(skipped);
  skips_[1].mul_(skipped);  // an update that is applied ends the skips in a row
  if (!routers_.empty()) update_routers(skipped.logical_not());
}

// Every rank makes the same change to its own copy of the routers' buffers. Their all-gather, with
// unit 0, has finished, so it cannot overwrite this update.
void Trainer::update_routers(const Tensor& applies) const {
  const Tensor counts = totals_.expert_tokens.clone();
  mesh_.dense_replicas->all_reduce(counts)->wait();
  for (const auto& [layer, router] : routers_) router.update(counts[layer], applies);
}

// With train.cuda_graph, the first call also records `work`, and later calls replay the recording.
void Trainer::run_on_device(const std::function<void()>& work) {
  if (recorded_step_) return recorded_step_();
  work();
  if (!config_.train.cuda_graph) return;
  const bool waits = model_.host_wait() != HostWait::none;
  if (waits) {
    warn_of_fallback(
        FallbackCause::unavailable,
        "train.cuda_graph needs the grouped product, so the step runs without a graph");
  }
  recorded_step_ = waits ? work : model_.runtime().device.record(work);
}

void Trainer::compute_gradients(const Rollouts* rollouts) {
  begin_step(rollouts);
  forward_and_backward();
}

}  // namespace conclave
