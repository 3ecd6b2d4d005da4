#pragma once

// The order in which a rank works through one step's micro-batches, as a plain list. It is made
// once, from the settings alone, and is the same on every rank. docs/architecture.md draws one.

#include <cstdint>
#include <vector>

namespace conclave {

// All but the first and last are the methods of Transformer that have these names.
enum class Op : std::uint8_t {
  gather_weights,  // waits for the weights of the units up to this one
  embed,
  save_input,
  start,
  dispatch,
  run_experts,
  finish,
  drop_activations,
  head_and_loss,
  recompute,
  start_backward,
  run_experts_backward,
  finish_backward,
  embed_backward,
  reduce_gradients,  // starts to sum the gradients of the units from this one on
};

struct Action {
  Op op;
  int16_t layer;  // the unit, for the two operations on weights and gradients
  int32_t micro_batch;

  bool operator==(const Action&) const = default;
};

struct ScheduleOptions {
  int64_t layers;
  int64_t micro_batches;  // of one rank
  bool recompute;
  bool overlap;           // whether communication runs while something else is computed
  bool exchanges_tokens;  // whether the experts are sharded over several ranks
};

// With `overlap` and `exchanges_tokens`, micro-batches run in pairs, and a pair's forward pass is
// interleaved with the previous pair's backward pass. One micro-batch then computes while the
// others' all-to-alls are in flight, and about two micro-batches' activations are alive at a time.
// Otherwise each micro-batch runs forward and backward before the next one starts.
std::vector<Action> make_schedule(const ScheduleOptions& options);

}  // namespace conclave
