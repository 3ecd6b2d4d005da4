#include "launch/experiments/sweep_branches.h"

#include "core/formats/checkpoint.h"
#include "core/optim/lr_schedule.h"
#include "launch/config/print.h"

namespace conclave {
namespace {

std::string all_but_length(ValidPoint point) {
  point.config.train.steps = point.config.train.tokens = 0;
  point.config.train.epochs = 0;
  return concat(point.ranks, to_json(point.config));
}

// A branch takes at least its last step itself.
int64_t last_shared_step(const OptimizerConfig& optimizer, int64_t shorter, int64_t longer) {
  int64_t shared = 0;
  for (int64_t differs = shorter; differs - shared > 1;) {
    const int64_t step = (shared + differs) / 2;
    const bool is_same =
        learning_rate(optimizer, step, shorter) == learning_rate(optimizer, step, longer);
    (is_same ? shared : differs) = step;
  }
  return shared;
}

}  // namespace

std::map<size_t, Branch> find_branches(const std::map<size_t, ValidPoint>& points,
                                       const std::function<int64_t(size_t)>& steps_of) {
  std::map<std::string, std::vector<size_t>> families;
  for (const auto& [number, point] : points) {
    if (point.config.optimizer.schedule != LrSchedule::cosine)
      families[all_but_length(point)].push_back(number);
  }
  std::map<size_t, Branch> branches;
  for (const auto& [name, family] : families) {
    if (family.size() < 2) continue;
    std::map<size_t, int64_t> steps;
    for (const size_t number : family) {
      const TrainConfig& train = points.at(number).config.train;
      steps[number] = train.epochs > 0 || train.tokens > 0 ? steps_of(number) : train.steps;
    }
    const size_t trunk = std::ranges::max(family, {}, [&](size_t number) { return steps[number]; });
    for (const size_t number : family) {
      const int64_t step =
          last_shared_step(points.at(number).config.optimizer, steps[number], steps[trunk]);
      if (steps[number] < steps[trunk] && step > 0) branches[number] = {trunk, step};
    }
  }
  return branches;
}

Path branch_point(const Path& trunk, int64_t step) {
  for (const Path& checkpoint : list_checkpoints(trunk)) {
    if (step_of(checkpoint) <= step) return checkpoint;
  }
  return {};
}

}  // namespace conclave
