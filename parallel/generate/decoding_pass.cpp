#include "parallel/generate/decoding_pass.h"

#include <ATen/ops/zeros.h>

#include "core/kernels/support/trace.h"
#include "parallel/train/run_schedule.h"

namespace conclave {

uint64_t sample_key(uint64_t seed, int64_t row, int64_t sample) {
  const uint64_t key = random_key(seed, RandomUse::sampling);
  return row == 0 && sample == 0 ? key : random_bits(random_bits(~key, row), sample);
}

void DecodingBatch::add_draw(uint64_t key, int64_t position) {
  rows.push_back(std::ssize(runs) - 1);
  uniforms.push_back(to_uniform(random_bits(key, position)));
}

void run_decoding_pass(const ShardedModel& model, std::span<DecodingBatch> batches,
                       const DrawOptions& options) {
  const Runtime& runtime = model.runtime();
  const TraceRange range(Phase::step);
  std::vector<Batch> micro_batches;
  for (DecodingBatch& own : batches) {
    Batch& batch = micro_batches.emplace_back(Batch::continuing(own.runs, runtime.device));
    batch.temperature = options.model_temperature;
    batch.logits = &own.logits;
  }
  run_schedule(model.schedule(std::ssize(batches), /*is_training=*/false), model, micro_batches,
               {});
  for (DecodingBatch& own : batches) {
    for (const auto& [sequence, tokens] : own.runs) sequence->length += std::ssize(tokens);
    if (!own.logits.defined() || own.rows.empty()) continue;
    own.draws = runtime.kernels.logits->draw(
        own.logits, {runtime.device.copy_of(own.rows), runtime.device.copy_of(own.uniforms),
                     options.choices, options.sampling, runtime.compute_type});
  }
}

// One rank writes each number, so the sum is exact.
Tensor gather_draws(const ShardedModel& model, std::span<const DecodingBatch> own, int64_t first,
                    int64_t count) {
  const Runtime& runtime = model.runtime();
  Tensor all = at::zeros({count, 2}, at::device(runtime.device.location()).dtype(at::kFloat));
  for (const DecodingBatch& batch : own) {
    if (batch.draws.defined()) all.narrow(0, first, batch.draws.size(0)).copy_(batch.draws);
    first += std::ssize(batch.rows);
  }
  runtime.mesh.world->all_reduce(all)->wait();
  all = all.cpu();
  if (all.select(1, 0).min().item<float>() < 0) fail("the model's output is not finite");
  return all;
}

}  // namespace conclave
