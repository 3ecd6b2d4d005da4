#include "parallel/train/schedule.h"

#include <algorithm>

#include "core/model/catalogue.h"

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
  explicit ScheduleBuilder(const ScheduleOptions& options) : options_(options) {}

  // Takes `forward` up through the layers and `backward` down through them, a layer at a time.
  // Each loop takes a micro-batch as far as its next all-to-all, which it starts.
  void sweep(Group forward, Group backward) {
    const bool gathers = !forward.empty() && forward.begin == 0;
    const bool reduces = options_.overlap && backward.end == options_.micro_batches;
    if (gathers) add(Op::gather_weights, layer_unit(0));
    for (int64_t i = forward.begin; i < forward.end; ++i) {
      add(Op::embed, 0, i);
      enter(0, i);
    }
    for (int64_t up = 0, down = options_.layers - 1; down >= 0; ++up, --down) {
      if (reduces) add(Op::reduce_gradients, layer_unit(down + 1));
      // A dispatch makes the host wait for its sizes, so the device is given work between two.
      for (int64_t i = 0; i < 2; ++i) {
        if (forward.begin + i < forward.end) add(Op::dispatch, up, forward.begin + i);
        if (backward.begin + i < backward.end)
          add(Op::run_experts_backward, down, backward.begin + i);
      }
      for (int64_t i = forward.begin; i < forward.end; ++i) add(Op::run_experts, up, i);
      for (int64_t i = backward.begin; i < backward.end; ++i) leave_backward(down, i);
      if (gathers) add(Op::gather_weights, layer_unit(up + 1));
      for (int64_t i = forward.begin; i < forward.end; ++i) leave(up, i);
    }
    if (reduces) add(Op::reduce_gradients, 0);
  }

  std::vector<Action> actions;

 private:
  void add(Op op, int64_t layer, int64_t micro_batch = 0) {
    actions.push_back({op, static_cast<int16_t>(layer), static_cast<int32_t>(micro_batch)});
  }

  void enter(int64_t layer, int64_t micro_batch) {
    if (options_.recompute) add(Op::save_input, layer, micro_batch);
    add(Op::start, layer, micro_batch);
  }

  // Finishes a layer, and enters the next. After the last come the loss and the backward pass.
  void leave(int64_t layer, int64_t micro_batch) {
    add(Op::finish, layer, micro_batch);
    if (options_.recompute) add(Op::drop_activations, layer, micro_batch);
    if (layer + 1 < options_.layers) return enter(layer + 1, micro_batch);
    add(Op::head_and_loss, layer, micro_batch);
    enter_backward(layer, micro_batch);
  }

  void enter_backward(int64_t layer, int64_t micro_batch) {
    if (options_.recompute) add(Op::recompute, layer, micro_batch);
    add(Op::start_backward, layer, micro_batch);
  }

  void leave_backward(int64_t layer, int64_t micro_batch) {
    add(Op::finish_backward, layer, micro_batch);
    if (layer > 0) return enter_backward(layer - 1, micro_batch);
    add(Op::embed_backward, 0, micro_batch);
  }

  ScheduleOptions options_;
};

}  // namespace

std::vector<Action> make_schedule(const ScheduleOptions& options) {
  ScheduleBuilder builder(options);
  if (options.overlap && options.exchanges_tokens) {
    Group previous;
    for (int64_t first = 0; first < options.micro_batches; first += 2) {
      const Group pair{first, std::min(first + 2, options.micro_batches)};
      builder.sweep(pair, previous);
      previous = pair;
    }
    builder.sweep({}, previous);
  } else {
    for (int64_t i = 0; i < options.micro_batches; ++i) {
      builder.sweep({i, i + 1}, {});
      builder.sweep({}, {i, i + 1});
    }
  }
  return std::move(builder.actions);
}

}  // namespace conclave
