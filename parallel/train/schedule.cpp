#include "parallel/train/schedule.h"

#include <algorithm>

#include "parallel/train/gathering.h"

namespace conclave {
namespace {

// Micro-batches [begin, end): at most two.
struct Group {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] bool empty() const { return begin == end; }
};

class ScheduleBuilder {
 public:
  explicit ScheduleBuilder(const ScheduleOptions& options)
      : options_(options), part_(options.part), count_(options.micro_batches) {}

  std::vector<Action> build() && {
    if (options_.stages > 1) {
      run_pipeline();
    } else if (options_.interleaves()) {
      run_in_pairs();
    } else {
      run_one_by_one();
    }
    if (reduces_early()) add(Op::reduce_gradients, 0);
    return std::move(actions_);
  }

 private:
  void run_one_by_one() {
    for (int64_t i = 0; i < count_; ++i) {
      sweep({i, i + 1}, {});
      if (options_.is_training) sweep({}, {i, i + 1});
    }
  }

  void run_in_pairs() {
    Group previous;
    for (int64_t first = 0; first < count_; first += 2) {
      const Group pair{first, std::min(first + 2, count_)};
      sweep(pair, previous);
      previous = pair;
    }
    sweep({}, previous);
  }

  // A micro-batch moves on by a stage at each tick, to the last and then back. Every stage starts
  // one exchange between two ticks, so all ranks start their collectives in one order. A stage
  // waits only for what it is about to use, so ticks need not take equally long.
  void run_pipeline() {
    const bool shares_head = options_.shares_head();
    const int64_t period = options_.interleaves() || !options_.is_training || shares_head ? 1 : 2;
    const int64_t round_trip = 2 * options_.stages - (shares_head ? 0 : 1);
    const auto due = [&](int64_t ticks) {
      const bool has_one = ticks >= 0 && ticks % period == 0 && ticks / period < count_;
      return has_one ? Group{ticks / period, ticks / period + 1} : Group{};
    };
    const auto forward_at = [&](int64_t tick) { return due(tick - options_.stage); };
    const auto head_at = [&](int64_t tick) {
      return shares_head ? due(tick - options_.stages) : Group{};
    };
    const auto backward_at = [&](int64_t tick) {
      return options_.is_training ? due(tick - (round_trip - options_.stage)) : Group{};
    };
    const auto pass = [&](Op op, Group group, bool applies) {
      if (applies && !group.empty()) add(op, 0, group.begin);
    };
    const bool has_previous = !part_.has_embedding();
    const bool has_next = !part_.has_head;
    const bool lends_head = shares_head && part_.has_head;
    const int64_t lag = std::min(options_.weight_lag(), count_);
    const int64_t last_tick =
        (options_.is_training ? round_trip : options_.stages - 1) + period * (count_ - 1);
    for (int64_t tick = 0; tick <= last_tick; ++tick) {
      const Group forward = forward_at(tick);
      const Group backward = backward_at(tick);
      // This needs nothing of another stage, so it comes before the wait.
      pass(Op::run_head, head_at(tick), lends_head);
      // Without a backward pass to wait for, the first stage would run far ahead.
      pass(Op::finish_exchanges, forward, has_previous || !options_.is_training);
      pass(Op::finish_exchanges, backward, has_next || lends_head);
      pass(Op::finish_head, backward, lends_head);
      if (options_.interleaves()) {
        if (!forward.empty() || !backward.empty()) sweep(forward, backward);
      } else {
        if (!backward.empty()) sweep({}, backward);
        if (!forward.empty()) sweep(forward, {});
      }
      pass(Op::finish_exchanges, head_at(tick), !has_previous);
      pass(Op::run_head, head_at(tick), !has_previous);
      pass(Op::send_forward, forward, has_next);
      pass(Op::send_backward, backward, has_previous);
      pass(Op::send_head, forward, lends_head);
      pass(Op::send_head_result, head_at(tick), !has_previous);
      pass(Op::receive_forward, forward_at(tick + 1), has_previous);
      pass(Op::receive_backward, backward_at(tick + 1), has_next);
      pass(Op::receive_head, head_at(tick + 1), !has_previous);
      pass(Op::receive_head_result, head_at(tick), lends_head);
      if (tick < last_tick) add(Op::start_exchange);
      if (lag > 0 && backward.end > lag && backward.end < count_) {
        add_weight_gradients({backward.begin - lag, backward.end - lag});
      }
    }
    // These fill the time in which the earlier stages finish.
    if (lag > 0) add_weight_gradients({std::max<int64_t>(0, count_ - 1 - lag), count_});
    add(Op::finish_exchanges);
  }

  void add_weight_gradients(Group group) {
    for (int64_t layer = part_.end_layer - 1; layer >= part_.first_layer; --layer) {
      // The gradients of a layer's copies travel while the next layer's are computed.
      const int64_t finished = layer + (options_.lent_layers.empty() ? 1 : 2);
      if (reduces_early() && group.end == count_) add(Op::reduce_gradients, layer_unit(finished));
      for (int64_t i = group.begin; i < group.end; ++i) add(Op::add_weight_gradients, layer, i);
    }
  }

  // Takes `forward` up through the layers and `backward` down through them, a layer at a time.
  // Each loop takes a micro-batch as far as its next all-to-all, which it starts.
  void sweep(Group forward, Group backward) {
    const bool gathers = options_.is_training && !forward.empty() && forward.begin == 0;
    const bool reduces = reduces_early() && options_.weight_lag() == 0 && backward.end == count_;
    if (gathers) add(Op::gather_weights, layer_unit(part_.first_layer));
    if ((!part_.has_head || options_.shares_head()) && !backward.empty())
      enter_backward(part_.end_layer - 1, backward.begin);
    for (int64_t i = forward.begin; i < forward.end; ++i) {
      if (part_.has_embedding()) add(Op::embed, 0, i);
      enter(part_.first_layer, i);
    }
    for (int64_t up = part_.first_layer, down = part_.end_layer - 1; up < part_.end_layer;
         ++up, --down) {
      if (reduces) add(Op::reduce_gradients, layer_unit(down + 1));
      // A dispatch makes the host wait for its sizes, so the device is given work between two.
      for (int64_t i = 0; i < 2; ++i) {
        if (forward.begin + i < forward.end) add(Op::dispatch, up, forward.begin + i);
        if (backward.begin + i < backward.end)
          add(Op::run_experts_backward, down, backward.begin + i);
      }
      for (int64_t i = forward.begin; i < forward.end; ++i) add(Op::run_experts, up, i);
      for (int64_t i = backward.begin; i < backward.end; ++i) {
        add(Op::finish_backward, down, i);
        enter_backward(down - 1, i);
      }
      if (gathers) add(Op::gather_weights, layer_unit(up + 1));
      for (int64_t i = forward.begin; i < forward.end; ++i) {
        add(Op::finish, up, i);
        if (recomputes() || !options_.is_training) add(Op::drop_activations, up, i);
        enter(up + 1, i);
      }
    }
  }

  // After the model's last layer come the loss and the backward pass.
  void enter(int64_t layer, int64_t micro_batch) {
    if (part_.has_layer(layer)) {
      if (recomputes()) add(Op::save_input, layer, micro_batch);
      add(Op::start, layer, micro_batch);
    } else if (part_.has_head && options_.shares_head()) {
      add(Op::start_head, layer, micro_batch);
    } else if (part_.has_head) {
      add(options_.is_training ? Op::head_and_loss : Op::head_alone, layer, micro_batch);
      if (options_.is_training) enter_backward(layer - 1, micro_batch);
    }
  }

  void enter_backward(int64_t layer, int64_t micro_batch) {
    if (part_.has_layer(layer)) {
      if (recomputes()) add(Op::recompute, layer, micro_batch);
      add(Op::start_backward, layer, micro_batch);
    } else if (part_.has_embedding()) {
      add(Op::embed_backward, 0, micro_batch);
    }
  }

  void add(Op op, int64_t layer = 0, int64_t micro_batch = 0) {
    actions_.push_back({op, static_cast<int16_t>(layer), static_cast<int32_t>(micro_batch)});
  }

  [[nodiscard]] bool recomputes() const { return options_.is_training && options_.recompute; }
  [[nodiscard]] bool reduces_early() const { return options_.is_training && options_.overlap; }

  ScheduleOptions options_;
  ModelPart part_;
  int64_t count_;
  std::vector<Action> actions_;
};

// Copies are filled while the layer's mixer first runs. Their gradients return while it last runs
// backward, or if those are put off, while the next layer's are computed.
std::vector<Action> with_lending(std::vector<Action> actions, const ScheduleOptions& options) {
  const bool defers = options.weight_lag() > 0;
  for (const int64_t layer : options.lent_layers) {
    if (!options.part.has_layer(layer)) continue;
    const auto is = [](Op op, int64_t of) {
      return [=](const Action& action) { return action.op == op && action.layer == of; };
    };
    const auto before_first = [&](Op op) { return std::ranges::find_if(actions, is(op, layer)); };
    const auto after_last = [&](Op op, int64_t of) {
      return std::find_if(actions.rbegin(), actions.rend(), is(op, of)).base();
    };
    const auto insert = [&](std::vector<Action>::iterator at, Op op) {
      actions.insert(at, {op, static_cast<int16_t>(layer), 0});
    };
    insert(before_first(Op::start), Op::lend);
    insert(before_first(Op::run_experts), Op::finish_lending);
    insert(defers
               ? after_last(Op::add_weight_gradients, std::max(layer - 1, options.part.first_layer))
               : after_last(Op::finish_backward, layer),
           Op::finish_returning);
    insert(after_last(defers ? Op::add_weight_gradients : Op::run_experts_backward, layer),
           Op::return_gradients);
  }
  return actions;
}

}  // namespace

ScheduleOptions schedule_options(const Config& config, const StagePlace& place,
                                 int64_t micro_batches, bool is_training) {
  return {.part = place.part,
          .micro_batches = micro_batches,
          .recompute = config.train.recompute,
          .overlap = config.parallel.overlap,
          .exchanges_tokens = place.expert_group > 1,
          .stage = place.stage,
          .stages = place.stages,
          .shards_weights = config.parallel.shard_weights && place.dense_replicas > 1,
          .ties_embeddings = config.model.tie_embeddings,
          .is_training = is_training,
          .finish_reads_matrices = config.moe.latent_dim > 0};
}

std::vector<Action> make_schedule(const ScheduleOptions& options) {
  const std::vector<Action> actions = with_lending(ScheduleBuilder(options).build(), options);
  return options.shards_weights ? with_gathering(actions, options) : actions;
}

}  // namespace conclave
