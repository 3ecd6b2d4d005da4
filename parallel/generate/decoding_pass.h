#pragma once

#include "parallel/train/sharded_model.h"

namespace conclave {

// How tokens are drawn from a model.
struct DrawOptions {
  SamplingOptions sampling;
  int64_t choices;  // only tokens below this are drawn
  // Divides the logits before the sampling does, and so shows in the log-probabilities.
  float model_temperature = 1;
};

// Seeds a sample of a row. Its random numbers depend on nothing but this and their position. The
// first sample of all has the seed's own, as a single prompt does.
uint64_t sample_key(uint64_t seed, int64_t row, int64_t sample);

// One micro-batch of a pass, and the tokens to draw after it.
struct DecodingBatch {
  void add_draw(uint64_t key, int64_t position);  // from the last run's logits

  std::vector<SequenceRun> runs;  // those that start their sequence come first
  std::vector<int64_t> rows;
  std::vector<float> uniforms;
  // The results, which only the stage with the head has.
  Tensor logits;  // [runs, V]
  Tensor draws;   // as LogitsKernel::draw gives them; undefined if there are none
};

// Collective. Continues the sequences. All ranks must have equally many batches, which may be
// empty.
void run_decoding_pass(const ShardedModel& model, std::span<DecodingBatch> batches,
                       const DrawOptions& options);

// Collective. Returns all `count` draws of a pass on the host, given those from `first` on that
// this rank has made, if any. It fails if the model's output was not finite.
Tensor gather_draws(const ShardedModel& model, std::span<const DecodingBatch> own, int64_t first,
                    int64_t count);

}  // namespace conclave
