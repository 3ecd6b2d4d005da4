#include "parallel/train/schedule.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/util/text.h"

namespace conclave {
namespace {

using Schedule = std::vector<Action>;

bool moves_parameters(const Action& action) { return action.op >= Op::gather_weights; }

ScheduleOptions in_pairs(int64_t layers, int64_t micro_batches) {
  return {.part = {0, layers, true},
          .micro_batches = micro_batches,
          .overlap = true,
          .exchanges_tokens = true};
}

// `ends` holds each stage's last layer + 1. Each bit of `flags` is a switch.
std::vector<ScheduleOptions> pipeline_of(const std::vector<int64_t>& ends, int64_t micro_batches,
                                         int flags) {
  const auto has = [&](int bit) { return ((flags >> bit) & 1) != 0; };
  std::vector<ScheduleOptions> stages;
  for (int64_t first = 0; const int64_t end : ends) {
    stages.push_back({{std::exchange(first, end), end, stages.size() + 1 == ends.size()},
                      micro_batches,
                      has(0),
                      has(1),
                      has(2),
                      std::ssize(stages),
                      std::ssize(ends),
                      has(3),
                      has(4)});
  }
  return stages;
}

void for_each_pipeline(const std::function<void(const std::vector<ScheduleOptions>&)>& test) {
  for (const std::vector<int64_t>& ends :
       {std::vector<int64_t>{1}, {2}, {5}, {1, 1}, {3, 5}, {1, 2, 6, 7}}) {
    for (const int64_t micro_batches : {1, 2, 3, 4, 9}) {
      for (int flags = 0; flags < 32; ++flags) {
        SCOPED_TRACE(concat(testing::PrintToString(ends), ", ", micro_batches,
                            " micro-batches, flags ", flags));
        test(pipeline_of(ends, micro_batches, flags));
      }
    }
  }
}

void for_each_schedule(const std::function<void(const ScheduleOptions&, const Schedule&)>& test) {
  for_each_pipeline([&](const std::vector<ScheduleOptions>& stages) {
    for (const ScheduleOptions& options : stages) test(options, make_schedule(options));
  });
}

// The unit whose matrices an action works with, or -1.
int64_t unit_of(const Action& action, const ScheduleOptions& options) {
  const Op op = action.op;
  if (op > Op::add_weight_gradients ||
      std::set{Op::save_input, Op::finish, Op::drop_activations}.contains(op))
    return -1;
  const bool embeds = op == Op::embed || op == Op::embed_backward ||
                      (op == Op::head_and_loss && options.ties_embeddings);
  return embeds ? 0 : layer_unit(action.layer);
}

// Runs the stages against each other, and returns when the last one ends. A layer's forward pass,
// backward pass and weight gradients take 1 each. A stage that waits for an exchange needs its
// peers to have started theirs, with the matching transfers. Returns -1 for a deadlock.
int64_t simulate(const std::vector<ScheduleOptions>& stages) {
  struct Exchange {
    std::multimap<int64_t, int32_t>
        transfers;  // the micro-batch, by the stage that it goes to and from
    int64_t start = 0;
  };
  struct Stage {
    Schedule schedule;
    size_t done = 0;
    int64_t now = 0;
    std::vector<Exchange> exchanges{1};  // the last has not started
  };
  std::vector<Stage> all;
  std::ranges::transform(stages, std::back_inserter(all), [](const ScheduleOptions& options) {
    return Stage{make_schedule(options)};
  });
  const auto on_route = [](const Exchange& exchange, int64_t route) {
    return std::ranges::subrange(exchange.transfers.lower_bound(route),
                                 exchange.transfers.upper_bound(route));
  };
  const auto finish_exchanges = [&](int64_t s) {
    for (size_t i = 0; i + 1 < all[s].exchanges.size(); ++i) {
      for (const auto& [route, micro_batch] : all[s].exchanges[i].transfers) {
        const std::vector<Exchange>& theirs = all[route / 100 + route % 100 - s].exchanges;
        if (i + 1 >= theirs.size() || !theirs[i].transfers.contains(route) ||
            !std::ranges::equal(on_route(theirs[i], route), on_route(all[s].exchanges[i], route)))
          return false;
        all[s].now = std::max(all[s].now, theirs[i].start);
      }
    }
    return true;
  };
  const auto advance = [&](int64_t s) {
    Stage& stage = all[s];
    if (stage.done == stage.schedule.size()) return false;
    const auto [op, layer, micro_batch] = stage.schedule[stage.done];
    const std::map<Op, int64_t> routes{{Op::send_forward, 100 * s + s + 1},
                                       {Op::receive_forward, 100 * (s - 1) + s},
                                       {Op::send_backward, 100 * s + s - 1},
                                       {Op::receive_backward, 100 * (s + 1) + s},
                                       {Op::send_head, 100 * s},
                                       {Op::receive_head, 100 * (std::ssize(all) - 1)},
                                       {Op::send_head_result, std::ssize(all) - 1},
                                       {Op::receive_head_result, s}};
    if (routes.contains(op)) stage.exchanges.back().transfers.emplace(routes.at(op), micro_batch);
    if (op == Op::finish_exchanges && !finish_exchanges(s)) return false;
    if (op == Op::start_exchange) {
      stage.exchanges.back().start = stage.now;
      stage.exchanges.emplace_back();
    }
    if (op == Op::start || op == Op::add_weight_gradients) ++stage.now;
    if (op == Op::finish_backward) stage.now += stages[s].weight_lag() > 0 ? 1 : 2;
    ++stage.done;
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int64_t s = 0; s < std::ssize(all); ++s) {
      while (advance(s)) moved = true;
    }
  }
  const bool has_ended = std::ranges::all_of(all, [&](const Stage& stage) {
    return stage.done == stage.schedule.size() && stage.exchanges.size() == all[0].exchanges.size();
  });
  return has_ended ? std::ranges::max(all, {}, &Stage::now).now : -1;
}

TEST(Schedule, TakesEachMicroBatchForwardAndThenBackward) {
  for_each_schedule([](const ScheduleOptions& options, const Schedule& schedule) {
    const ModelPart& part = options.part;
    for (int32_t i = 0; i < options.micro_batches; ++i) {
      Schedule expected;
      const auto add = [&](std::initializer_list<Op> ops, int64_t layer) {
        for (const Op op : ops) {
          const bool is_optional =
              op == Op::save_input || op == Op::drop_activations || op == Op::recompute;
          if (!is_optional || options.recompute) expected.push_back({op, int16_t(layer), i});
        }
      };
      add({part.has_embedding() ? Op::embed : Op::receive_forward}, 0);
      for (int64_t layer = part.first_layer; layer < part.end_layer; ++layer) {
        add({Op::save_input, Op::start, Op::dispatch, Op::run_experts, Op::finish,
             Op::drop_activations},
            layer);
      }
      part.has_head ? add({Op::head_and_loss}, part.end_layer)
                    : add({Op::send_forward, Op::receive_backward}, 0);
      for (int64_t layer = part.end_layer; layer-- > part.first_layer;) {
        add({Op::recompute, Op::start_backward, Op::run_experts_backward, Op::finish_backward},
            layer);
      }
      add({part.has_embedding() ? Op::embed_backward : Op::send_backward}, 0);
      for (int64_t layer = part.end_layer;
           options.weight_lag() > 0 && layer-- > part.first_layer;) {
        add({Op::add_weight_gradients}, layer);
      }
      Schedule own = schedule;
      std::erase_if(
          own, [&](const Action& a) { return a.op >= Op::start_exchange || a.micro_batch != i; });
      EXPECT_EQ(own, expected) << i;
    }
  });
}

TEST(Schedule, UsesWeightsAfterTheyAreGatheredAndBeforeTheirGradientsAreReduced) {
  for_each_schedule([](const ScheduleOptions& options, const Schedule& schedule) {
    int64_t gathered = -1;
    int64_t reduced = INT64_MAX;
    for (const Action& action : schedule) {
      if (action.op == Op::gather_weights) gathered = action.layer;
      if (action.op == Op::reduce_gradients) reduced = action.layer;
      // Tied embeddings are summed across stages, and so after their last exchange has started.
      EXPECT_FALSE(action.op == Op::start_exchange && reduced == 0);
      EXPECT_LE(unit_of(action, options), gathered);
      EXPECT_LT(unit_of(action, options), reduced);
    }
    EXPECT_EQ(reduced, options.overlap ? 0 : INT64_MAX);
  });
}

TEST(Schedule, HasShardedUnitsWholeWhileTheyComputeAndOnlyAFewAtATime) {
  for_each_schedule([](const ScheduleOptions& options, const Schedule& schedule) {
    if (!options.shards_weights) return;
    std::set<int64_t> fetched;
    std::set<int64_t> usable;
    std::set<int64_t> open;
    bool is_summing = false;
    const std::set adding{Op::head_and_loss, Op::start_backward, Op::run_experts_backward,
                          Op::finish_backward, Op::embed_backward};
    for (const Action& action : schedule) {
      const Op op = action.op;
      const int64_t unit = unit_of(action, options);
      EXPECT_TRUE(op != Op::fetch || fetched.insert(action.layer).second);
      EXPECT_TRUE(op != Op::use ||
                  (fetched.contains(action.layer) && usable.insert(action.layer).second));
      EXPECT_TRUE(op != Op::release ||
                  fetched.erase(action.layer) + usable.erase(action.layer) == 2);
      EXPECT_TRUE(op != Op::open_gradients || open.insert(action.layer).second);
      EXPECT_TRUE(op != Op::close_gradients || open.erase(action.layer) == 1);
      if (op == Op::close_gradients || op == Op::finish_gradients)
        is_summing = op == Op::close_gradients;
      EXPECT_TRUE(unit < 0 || op == Op::embed_backward || usable.contains(unit));
      EXPECT_TRUE(!adding.contains(op) || open.contains(unit));
      EXPECT_LE(fetched.size(), options.interleaves() ? 4 : options.overlap ? 2 : 1);
      EXPECT_LE(open.size() + (is_summing ? 1 : 0), options.overlap ? 2 : 1);
    }
    EXPECT_TRUE(fetched.empty() && open.empty() && !is_summing);
  });
}

TEST(Schedule, FetchesALayerBeforeTheOneBeforeItComputes) {
  const Schedule schedule = make_schedule(
      {.part = {0, 6, true}, .micro_batches = 1, .overlap = true, .shards_weights = true});
  for (int16_t layer = 0; layer < 6; ++layer) {
    EXPECT_LT(std::ranges::find(schedule, Action{Op::fetch, int16_t(layer_unit(layer + 1)), 0}),
              std::ranges::find(schedule, Action{Op::start, layer, 0}));
  }
}

// The bounds are what `plan` assumes.
TEST(Schedule, KeepsTheActivationsOfAFewMicroBatches) {
  for_each_schedule([](const ScheduleOptions& options, const Schedule& schedule) {
    int64_t alive = 0;
    int64_t most = 0;
    for (const Action& action : schedule) {
      if (action.op == Op::start || action.op == Op::recompute) most = std::max(most, ++alive);
      if (action.op == Op::drop_activations || action.op == Op::finish_backward) --alive;
    }
    const int64_t each = options.recompute ? 1 : options.part.end_layer - options.part.first_layer;
    const int64_t ahead = options.recompute ? 1 : options.stages - options.stage;
    const int64_t in_pairs = 2 * each + (options.micro_batches > 2 ? 2 : 0);
    EXPECT_EQ(alive, 0);
    EXPECT_LE(most, !options.interleaves() ? ahead * each
                    : options.stages == 1  ? in_pairs
                                           : (2 * ahead - 1) * each + 1);
  });
}

TEST(Pipeline, StagesAgreeOnEveryExchange) {
  for_each_pipeline([](std::vector<ScheduleOptions> stages) {
    EXPECT_GT(simulate(stages), 0);
    for (ScheduleOptions& options : stages) options.is_training = false;
    EXPECT_GT(simulate(stages), 0);
  });
}

TEST(Pipeline, StagesAgreeWhenTheyShareTheHead) {
  for_each_pipeline([](std::vector<ScheduleOptions> stages) {
    if (stages.size() == 1) return;
    for (ScheduleOptions& options : stages) options.part.lent_head = 0.5;
    EXPECT_GT(simulate(stages), 0);
  });
}

TEST(Schedule, HasCopiesFromALayersFirstDispatchUntilItsGradientsAreReduced) {
  for_each_schedule([](ScheduleOptions options, const Schedule& /*plain*/) {
    const auto layer = static_cast<int16_t>(options.part.first_layer + options.micro_batches % 2);
    if (!options.part.has_layer(layer)) return;
    options.lent_layers = {layer};
    std::vector<Op> seen;
    for (const Action& action : make_schedule(options)) {
      const bool reduces = action.op == Op::reduce_gradients && action.layer <= layer_unit(layer);
      EXPECT_TRUE(!reduces || seen.size() == 4);
      if (action.layer != layer) continue;
      if (action.op >= Op::lend && action.op <= Op::finish_returning) seen.push_back(action.op);
      EXPECT_TRUE(action.op != Op::start || !seen.empty());
      const std::set computing{Op::run_experts, Op::run_experts_backward, Op::add_weight_gradients};
      EXPECT_TRUE(!computing.contains(action.op) || seen.size() == 2);
    }
    EXPECT_EQ(seen, (std::vector{Op::lend, Op::finish_lending, Op::return_gradients,
                                 Op::finish_returning}));
  });
}

TEST(Pipeline, WeightGradientsFillTwoThirdsOfTheBubble) {
  constexpr int64_t work = 3 * 12;
  EXPECT_EQ(simulate(pipeline_of({1, 2, 3, 4}, 12, /*recompute*/ 1)), work + 3 * 3);
  EXPECT_EQ(simulate(pipeline_of({1, 2, 3, 4}, 12, 0)), work + 3);
}

TEST(Pipeline, RunsOneMicroBatchWhileAnothersAllToAllIsInFlight) {
  for (const ScheduleOptions& options : pipeline_of({3, 6}, 8, /*overlap, exchanges_tokens*/ 6)) {
    const Schedule schedule = make_schedule(options);
    const std::set computing{Op::run_experts, Op::run_experts_backward, Op::finish_backward,
                             Op::start};
    const std::map<Op, Op> awaited_by{{Op::dispatch, Op::run_experts},
                                      {Op::run_experts, Op::finish},
                                      {Op::start_backward, Op::run_experts_backward},
                                      {Op::run_experts_backward, Op::finish_backward}};
    for (auto action = schedule.begin(); action != schedule.end(); ++action) {
      if (!awaited_by.contains(action->op) || action->micro_batch != 4) continue;
      const auto wait =
          std::find(action, schedule.end(), Action{awaited_by.at(action->op), action->layer, 4});
      EXPECT_TRUE(std::any_of(action + 1, wait,
                              [&](const Action& other) { return computing.contains(other.op); }));
    }
  }
}

TEST(Schedule, QueuesOtherWorkBeforeEachWaitForSizes) {
  const std::vector<Action> schedule = make_schedule(in_pairs(3, 6));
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
  const std::vector<Action> schedule = make_schedule(in_pairs(3, 4));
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
