#include "parallel/train/gathering.h"

#include <algorithm>
#include <map>
#include <set>

namespace conclave {
namespace {

// The unit whose matrices an action touches, and whether it reads them or adds to their gradients.
struct Touch {
  int64_t unit = 0;
  bool reads = false;
  bool adds = false;
};

Touch touch_of(const Action& action, const ScheduleOptions& options) {
  const int64_t unit = layer_unit(action.layer);
  switch (action.op) {
    case Op::embed:
      return {.unit = 0, .reads = true};
    case Op::embed_backward:
      return {.unit = 0, .adds = true};
    case Op::head_and_loss:
    case Op::head_alone:
      return {
          .unit = options.ties_embeddings ? 0 : unit, .reads = true, .adds = options.is_training};
    case Op::return_gradients:
    case Op::finish_returning:
      return {.unit = unit, .adds = true};
    case Op::lend:
    case Op::start:
    case Op::dispatch:
    case Op::run_experts:
    case Op::recompute:
      return {.unit = unit, .reads = true};
    case Op::finish:
      return {.unit = unit, .reads = options.finish_reads_matrices};
    case Op::start_backward:
    case Op::run_experts_backward:
    case Op::finish_backward:
      return {.unit = unit, .reads = true, .adds = true};
    default:
      return {};
  }
}

// A stretch of the schedule, from one action to another, during which a unit stays gathered.
struct Visit {
  int64_t unit;
  int64_t first;
  int64_t last;
};

// A visit lasts as long as its unit is among the `window` that were touched last.
std::vector<Visit> find_visits(const std::vector<Action>& schedule, const ScheduleOptions& options,
                               bool Touch::* way, size_t window) {
  std::vector<Visit> visits;
  std::vector<size_t> recent;  // visits, the latest last
  for (int64_t at = 0; at < std::ssize(schedule); ++at) {
    const Touch touch = touch_of(schedule[at], options);
    if (!(touch.*way)) continue;
    const auto open =
        std::ranges::find(recent, touch.unit, [&](size_t i) { return visits[i].unit; });
    if (open != recent.end()) {
      visits[*open].last = at;
      std::rotate(open, open + 1, recent.end());
      continue;
    }
    if (recent.size() == window) recent.erase(recent.begin());
    recent.push_back(visits.size());
    visits.push_back({touch.unit, at, at});
  }
  return visits;
}

// Each visit's fetch starts, in order, as soon as fewer than `room` others are whole.
std::vector<int64_t> time_fetches(const std::vector<Visit>& visits, size_t room) {
  std::vector<int64_t> fetches;
  std::multiset<int64_t> releases;  // the latest `room` of them
  std::map<int64_t, int64_t> release_by_unit;
  int64_t fetch = 0;
  for (const Visit& visit : visits) {
    if (releases.size() == room) fetch = std::max(fetch, std::min(*releases.begin(), visit.first));
    fetch = std::max(fetch, release_by_unit[visit.unit]);  // the unit's last visit must be over
    fetches.push_back(fetch);
    release_by_unit[visit.unit] = visit.last + 1;
    releases.insert(visit.last + 1);
    if (releases.size() > room) releases.erase(releases.begin());
  }
  return fetches;
}

}  // namespace

std::vector<Action> with_gathering(const std::vector<Action>& schedule,
                                   const ScheduleOptions& options) {
  std::multimap<int64_t, Action> added;  // by the position that they come before, and then in order
  const auto add = [&](int64_t position, Op op, int64_t unit) {
    added.emplace(position, Action{op, static_cast<int16_t>(unit), 0});
  };
  // An interleaved sweep is at two layers at once.
  const size_t layers_at_once = options.interleaves() ? 2 : 1;
  const std::vector<Visit> readings =
      find_visits(schedule, options, &Touch::reads, options.overlap ? layers_at_once + 1 : 1);
  const std::vector<Visit> additions = find_visits(schedule, options, &Touch::adds, layers_at_once);
  for (const Visit& visit : readings) add(visit.last + 1, Op::release, visit.unit);
  for (const Visit& visit : additions) {
    add(visit.last + 1, Op::close_gradients, visit.unit);
    if (!options.overlap || &visit == &additions.back()) {
      add(options.overlap ? std::ssize(schedule) : visit.last + 1, Op::finish_gradients, 0);
    }
  }
  // Two sweeps run side by side only once a backward pass has a later micro-batch to run with.
  const bool runs_both_ways =
      options.interleaves() && options.micro_batches > (options.stages == 1 ? 2 : 1);
  // Each sweep has the unit that it uses and, with overlap, the next.
  const size_t sweeps = runs_both_ways ? 2 : 1;
  const std::vector<int64_t> fetches = time_fetches(readings, sweeps * (options.overlap ? 2 : 1));
  for (size_t i = 0; i < readings.size(); ++i) add(fetches[i], Op::fetch, readings[i].unit);
  for (const Visit& visit : readings) add(visit.first, Op::use, visit.unit);
  for (int64_t open_until = -1; const Visit& visit : additions) {
    // The sum in flight makes room, so that there are never three whole gradients.
    if (open_until > visit.first) add(visit.first, Op::finish_gradients, 0);
    add(visit.first, Op::open_gradients, visit.unit);
    open_until = std::max(open_until, visit.last);
  }

  std::vector<Action> merged;
  auto copied = schedule.begin();
  for (const auto& [position, action] : added) {
    merged.insert(merged.end(), copied, schedule.begin() + position);
    copied = schedule.begin() + position;
    merged.push_back(action);
  }
  merged.insert(merged.end(), copied, schedule.end());
  return merged;
}

}  // namespace conclave
