#include "parallel/train/run_schedule.h"

#include "parallel/comm/messages.h"

namespace conclave {
namespace {

constexpr int next_stage = 1;
constexpr int previous_stage = -1;

class Runner {
 public:
  Runner(const ShardedModel& model, const ScheduleContext& context)
      : model_(model), context_(context), mesh_(model.runtime().mesh), messages_(*mesh_.pipeline) {}

  // A micro-batch's forward pass is embed; for each layer start, dispatch, run_experts and finish;
  // and then head_and_loss. schedule.cpp makes the list.
  void run(const Action& action, MicroBatchState& state) {
    const Transformer& model = model_.transformer();
    GatheredUnits& gathered = model_.gathered();
    const int64_t layer = action.layer;
    // clang-format off
    switch (action.op) {
      case Op::embed:                return model.embed(state);
      case Op::save_input:           return Transformer::save_input(layer, state);
      case Op::start:                return model.start(layer, state, context_.totals);
      case Op::dispatch:             return model.dispatch(layer, state);
      case Op::run_experts:          return model.run_experts(layer, state);
      case Op::finish:               return model.finish(layer, state);
      case Op::drop_activations:     return Transformer::drop_activations(layer, state);
      case Op::head_and_loss:        return model.head_and_loss(state, *context_.objective, *context_.totals);
      case Op::head_alone:           return model.head_alone(state, context_.totals);
      case Op::recompute:            return model.recompute(layer, state);
      case Op::start_backward:       return model.start_backward(layer, state);
      case Op::run_experts_backward: return model.run_experts_backward(layer, state);
      case Op::finish_backward:      return model.finish_backward(layer, state);
      case Op::embed_backward:       return model.embed_backward(state);
      case Op::add_weight_gradients: return Transformer::add_weight_gradients(layer, state);
      case Op::start_head:           return model.start_head(state, lent(action, state), *context_.objective, *context_.totals);
      case Op::run_head:             return model.run_head(state);
      case Op::finish_head:          return model.finish_head(state, *context_.totals);

      case Op::lend:                 return model_.servers().lend(layer);
      case Op::finish_lending:       return model_.servers().finish_lending(layer);
      case Op::return_gradients:     return model_.servers().return_gradients(layer);
      case Op::finish_returning:     return model_.servers().finish_returning(layer);

      case Op::send_forward:         return send(next_stage, state.stream.residual, state.stream.branch);
      case Op::receive_forward:      return receive_forward(state);
      case Op::send_backward:        return send(previous_stage, state.d_residual, state.d_branch);
      case Op::receive_backward:     return receive(next_stage, state.batch, state.d_residual, state.d_branch);
      case Op::send_head:            return send_head(state.head.lent);
      case Op::receive_head:         return receive_head(lent(action, state), state);
      case Op::send_head_result:     return send_head_result(std::exchange(state.head.lent.result, {}));
      case Op::receive_head_result:  return receive_head_result(lent(action, state), state);
      case Op::start_exchange:       return in_flight_.push_back(messages_.start());
      case Op::finish_exchanges:     return finish_exchanges();
      case Op::gather_weights:       return context_.store->gather(layer);
      case Op::reduce_gradients:     return context_.store->start_reduction(layer);
      case Op::fetch:                return gathered.fetch(layer);
      case Op::use:                  return gathered.use(layer);
      case Op::release:              return gathered.release(layer);
      case Op::open_gradients:       return gathered.open_gradients(layer);
      case Op::close_gradients:      return gathered.close_gradients(layer);
      case Op::finish_gradients:     return gathered.finish_gradients();
    }
    // clang-format on
  }

 private:
  // The stream crosses as its two terms, so the next norm adds them as it would on one rank.
  void send(int direction, Tensor& residual, Tensor& branch) {
    if (branch.size(0) > 0) {
      messages_.send(neighbour(direction), residual);
      messages_.send(neighbour(direction), branch);
    }
    residual.reset();
    branch.reset();
  }

  void receive(int direction, const Batch& batch, Tensor& residual, Tensor& branch) {
    const std::array shape{batch.inputs.numel(), model_.spec().model.emb_dim};
    branch = batch.inputs.new_empty(shape, model_.runtime().compute_type);
    if (branch.size(0) == 0) return;
    residual = batch.inputs.new_empty(shape, at::kFloat);
    messages_.receive(neighbour(direction), residual);
    messages_.receive(neighbour(direction), branch);
  }

  void receive_forward(MicroBatchState& state) {
    model_.transformer().expect_stream(state);
    receive(previous_stage, state.batch, state.stream.residual, state.stream.branch);
  }

  [[nodiscard]] int64_t lent(const Action& action, const MicroBatchState& state) const {
    return model_.transformer().head().lent_targets(state.batch, action.micro_batch);
  }

  // The head's four messages go between the last stage and the first.
  void send_head(HeadLayer::Targets& lent) {
    if (!lent.x.defined()) return;
    messages_.send(0, lent.weights.expand({lent.x.size(0)}).contiguous());
    messages_.send(0, std::exchange(lent.x, {}));
  }

  void receive_head(int64_t count, MicroBatchState& state) {
    receive_targets(mesh_.pipeline->size() - 1, count, state.batch, state.head.lent.weights,
                    state.head.lent.x);
  }

  void send_head_result(const HeadResult& result) {
    if (!result.losses.defined()) return;
    messages_.send(mesh_.pipeline->size() - 1, result.losses);
    messages_.send(mesh_.pipeline->size() - 1, result.d_x);
  }

  void receive_head_result(int64_t count, MicroBatchState& state) {
    HeadResult& result = state.head.lent.result;
    receive_targets(0, count, state.batch, result.losses, result.d_x);
  }

  // A number and a row for each.
  void receive_targets(int rank, int64_t count, const Batch& batch, Tensor& numbers, Tensor& rows) {
    if (count == 0) return;
    numbers = batch.inputs.new_empty({count}, at::kFloat);
    rows =
        batch.inputs.new_empty({count, model_.spec().model.emb_dim}, model_.runtime().compute_type);
    messages_.receive(rank, numbers);
    messages_.receive(rank, rows);
  }

  void finish_exchanges() {
    for (const Pending& exchange : std::exchange(in_flight_, {})) exchange->wait();
  }

  [[nodiscard]] int neighbour(int direction) const { return mesh_.stage_index + direction; }

  const ShardedModel& model_;
  ScheduleContext context_;
  const Mesh& mesh_;
  Messages messages_;  // for the next exchange between stages
  std::vector<Pending> in_flight_;
};

}  // namespace

void run_schedule(const std::vector<Action>& schedule, const ShardedModel& model,
                  std::span<const Batch> micro_batches, const ScheduleContext& context) {
  const bool defers =
      std::ranges::find(schedule, Op::add_weight_gradients, &Action::op) != schedule.end();
  std::vector<MicroBatchState> states;
  states.reserve(micro_batches.size());
  for (const Batch& batch : micro_batches) {
    // A pass that wants logits wants them all on each rank.
    states.push_back({batch.logits ? batch : model.share_of(batch)});
    if (defers) states.back().deferred.resize(model.part().end_layer);
  }
  Runner runner(model, context);
  for (const Action& action : schedule) runner.run(action, states[action.micro_batch]);
}

}  // namespace conclave
