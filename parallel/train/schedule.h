#pragma once

// The order in which a rank works through one step's micro-batches, as a plain list. It is made
// once, from the settings alone, and is the same on every rank of a pipeline stage.
// For one micro-batch on one rank it is the order that transformer.h gives. run_schedule.cpp
// executes it.

#include <cstdint>
#include <vector>

#include "core/config.h"
#include "core/model/catalogue.h"

namespace conclave {

enum class Op : std::uint8_t {
  // The methods of Transformer that have these names.
  embed,
  save_input,
  start,
  dispatch,
  run_experts,
  finish,
  drop_activations,
  head_and_loss,
  head_alone,
  recompute,
  start_backward,
  run_experts_backward,
  finish_backward,
  embed_backward,
  // A layer's products for its weights' gradients. A schedule that has any defers them all.
  add_weight_gradients,

  // A head that two stages share, in place of `head_and_loss`.
  start_head,
  run_head,
  finish_head,

  // The methods of ExpertServers.
  lend,
  finish_lending,
  return_gradients,
  finish_returning,

  // Between stages. The first eight add something of a micro-batch to the next exchange.
  send_forward,
  receive_forward,
  send_backward,
  receive_backward,
  send_head,
  receive_head,
  send_head_result,
  receive_head_result,
  start_exchange,
  finish_exchanges,

  // The rest act on a unit. These two are for the weights that are whole on each rank.
  gather_weights,    // waits for the weights of the units up to this one
  reduce_gradients,  // starts to sum the gradients of the units from this one on

  // The methods of GatheredUnits, for the weights that are not.
  fetch,
  use,
  release,
  open_gradients,
  close_gradients,
  finish_gradients,
};

struct Action {
  Op op;
  int16_t layer;  // or the unit. The head counts as the layer after the last.
  int32_t micro_batch;

  bool operator==(const Action&) const = default;
};

struct ScheduleOptions {
  ModelPart part;
  int64_t micro_batches;  // of one rank
  bool recompute = false;
  bool overlap = false;           // whether communication runs while something else is computed
  bool exchanges_tokens = false;  // whether the experts are sharded over several ranks
  int64_t stage = 0;
  int64_t stages = 1;
  bool shards_weights = false;
  bool ties_embeddings = false;
  bool is_training = true;             // if not, there is no backward pass
  bool finish_reads_matrices = false;  // as it does to widen the output of latent experts
  std::vector<int64_t> lent_layers{};  // sorted: those whose experts may have copies

  [[nodiscard]] bool shares_head() const { return is_training && part.lent_head > 0; }

  // Whether forward and backward passes share a sweep through the layers, so that one micro-batch
  // computes while another's all-to-all is in flight.
  [[nodiscard]] bool interleaves() const { return is_training && overlap && exchanges_tokens; }

  // How many micro-batches this stage's weight gradients trail its backward passes by. Their
  // operands would take back the memory that recomputation and sharding save.
  [[nodiscard]] int64_t weight_lag() const {
    return is_training && !recompute && !shards_weights ? stage : 0;
  }
};

// Where a rank is in its job, whether that is real or planned. The last two are numbers of ranks.
struct StagePlace {
  ModelPart part;
  int64_t stage;
  int64_t stages;
  int64_t expert_group;
  int64_t dense_replicas;
};

ScheduleOptions schedule_options(const Config& config, const StagePlace& place,
                                 int64_t micro_batches, bool is_training);

// A single stage that interleaves takes micro-batches in pairs: a pair's forward pass runs with the
// previous pair's backward pass, and about two micro-batches' activations are alive at a time.
// Otherwise each micro-batch runs forward and backward before the next one starts.
//
// Several stages run one forward and one backward pass in turn (1F1B), or side by side if they
// interleave. A shared head takes a tick of its own between the two.
std::vector<Action> make_schedule(const ScheduleOptions& options);

}  // namespace conclave
