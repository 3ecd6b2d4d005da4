#include "parallel/train/schedule.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "core/model/catalogue.h"
#include "core/util/text.h"

namespace conclave {
namespace {

bool moves_parameters(const Action& action) {
  return action.op == Op::gather_weights || action.op == Op::reduce_gradients;
}

void for_each_schedule(
    const std::function<void(const ScheduleOptions&, const std::vector<Action>&)>& test) {
  for (const int64_t layers : {1, 2, 5}) {
    for (const int64_t micro_batches : {1, 2, 3, 4, 7}) {
      for (int flags = 0; flags < 8; ++flags) {
        SCOPED_TRACE(concat(layers, " layers, ", micro_batches, " micro-batches, flags ", flags));
        const ScheduleOptions options{layers, micro_batches, (flags & 1) != 0, (flags & 2) != 0,
                                      (flags & 4) != 0};
        test(options, make_schedule(options));
      }
    }
  }
}

TEST(Schedule, TakesEachMicroBatchForwardAndThenBackward) {
  for_each_schedule([](const ScheduleOptions& options, const std::vector<Action>& schedule) {
    for (int32_t i = 0; i < options.micro_batches; ++i) {
      std::vector<Action> expected{{Op::embed, 0, i}};
      const auto add = [&](std::initializer_list<Op> ops, int64_t layer) {
        for (const Op op : ops) {
          const bool is_optional =
              op == Op::save_input || op == Op::drop_activations || op == Op::recompute;
          if (!is_optional || options.recompute) expected.push_back({op, int16_t(layer), i});
        }
      };
      for (int64_t layer = 0; layer < options.layers; ++layer) {
        add({Op::save_input, Op::start, Op::dispatch, Op::run_experts, Op::finish,
             Op::drop_activations},
            layer);
      }
      add({Op::head_and_loss}, options.layers - 1);
      for (int64_t layer = options.layers; layer-- > 0;) {
        add({Op::recompute, Op::start_backward, Op::run_experts_backward, Op::finish_backward},
            layer);
      }
      add({Op::embed_backward}, 0);
      std::vector<Action> own = schedule;
      std::erase_if(own,
                    [&](const Action& a) { return moves_parameters(a) || a.micro_batch != i; });
      EXPECT_EQ(own, expected) << i;
    }
  });
}

TEST(Schedule, UsesWeightsAfterTheyAreGatheredAndBeforeTheirGradientsAreReduced) {
  for_each_schedule([](const ScheduleOptions& options, const std::vector<Action>& schedule) {
    int64_t gathered = -1;
    int64_t reduced = INT64_MAX;
    for (const auto& [op, layer, micro_batch] : schedule) {
      if (op == Op::gather_weights) gathered = layer;
      if (op == Op::reduce_gradients) reduced = layer;
      if (op == Op::gather_weights || op == Op::reduce_gradients) continue;
      const bool embeds = op == Op::embed || op == Op::embed_backward;
      const int64_t unit = embeds ? 0 : layer_unit(op == Op::head_and_loss ? layer + 1 : layer);
      EXPECT_LE(unit, gathered);
      EXPECT_LT(unit, reduced);
    }
    EXPECT_EQ(reduced, options.overlap ? 0 : INT64_MAX);
  });
}

// The bound is what `plan` assumes.
TEST(Schedule, KeepsAboutTwoMicroBatchesOfActivations) {
  for_each_schedule([](const ScheduleOptions& options, const std::vector<Action>& schedule) {
    int64_t alive = 0;
    int64_t most = 0;
    for (const Action& action : schedule) {
      if (action.op == Op::start || action.op == Op::recompute) most = std::max(most, ++alive);
      if (action.op == Op::drop_activations || action.op == Op::finish_backward) --alive;
    }
    const bool in_pairs = options.overlap && options.exchanges_tokens;
    const int64_t each = options.recompute ? 1 : options.layers;
    EXPECT_EQ(alive, 0);
    EXPECT_LE(most, in_pairs ? 2 * each + (options.micro_batches > 2 ? 2 : 0) : each);
  });
}

TEST(Schedule, QueuesOtherWorkBeforeEachWaitForSizes) {
  const std::vector<Action> schedule = make_schedule({3, 6, false, true, true});
  const std::set computing{Op::start, Op::run_experts, Op::run_experts_backward};
  for (auto action = schedule.begin(); action != schedule.end(); ++action) {
    if (action->op != Op::dispatch) continue;
    const auto start =
        std::ranges::find(schedule, Action{Op::start, action->layer, action->micro_batch});
    // In the first pair there is no backward pass yet, so only the other's dispatch comes between.
    EXPECT_TRUE(std::any_of(start + 1, action, [&](const Action& other) {
      return computing.contains(other.op) || (action->micro_batch == 1 && other.op == Op::dispatch);
    }));
  }
}

TEST(Schedule, GivesEveryAllToAllOfAPairOtherWorkToHideBehind) {
  const std::vector<Action> schedule = make_schedule({3, 4, false, true, true});
  const std::set starts{Op::dispatch, Op::run_experts, Op::start_backward,
                        Op::run_experts_backward};
  for (auto action = schedule.begin(); action != schedule.end(); ++action) {
    if (!starts.contains(action->op)) continue;
    EXPECT_NE(std::find_if_not(action + 1, schedule.end(), moves_parameters)->micro_batch,
              action->micro_batch);
  }
}

}  // namespace
}  // namespace conclave
