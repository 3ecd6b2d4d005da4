#include "launch/experiments/sweep_runner.h"

#include <fstream>

#include "core/formats/checkpoint.h"
#include "launch/experiments/sweep_data.h"
#include "launch/experiments/sweep_results.h"
#include "launch/experiments/sweep_slots.h"
#include "launch/job/children.h"
#include "launch/job/installation.h"
#include "launch/job/log.h"
#include "launch/job/mpirun.h"
#include "launch/run/run_setup.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

std::string describe_failure(const Path& log, int status) {
  std::ifstream input(log);
  for (std::string line; std::getline(input, line);) {
    if (const size_t at = line.find("error: "); at != std::string::npos) return line.substr(at + 7);
  }
  return concat("the job ended with status ", status, "; see ", log.string());
}

class SweepRunner {
 public:
  SweepRunner(Job& job, const Sweep& sweep, Json points, const std::map<size_t, ValidPoint>& valid,
              const std::map<size_t, Branch>& branches)
      : job_(job), sweep_(sweep), points_(std::move(points)), valid_(valid), branches_(branches) {}

  // Returns the results.
  Json run() {
    std::vector<Config> unblocked;
    for (size_t i = 0; i < points_.size(); ++i) {
      is_pending(i) ? waiting_.push_back(i) : take_result(i);
    }
    for (const size_t i : waiting_) {
      if (is_ready(i)) unblocked.push_back(valid_.at(i).config);
    }
    const auto slots = divide_host(sweep_, job_.host(), unblocked);
    if (slots.size() > 1 && waiting_.size() > 1)
      log::info(concat("running up to ", slots.size(), " points side by side"));
    Json results = write();
    const Children children;
    bool is_stopping = false;
    while (true) {
      for (int64_t slot = 0; slot < std::ssize(slots) && !is_stopping && !Children::was_signalled();
           ++slot) {
        const auto next = std::ranges::find_if(waiting_, [&](size_t i) { return is_ready(i); });
        if (running_.contains(slot) || next == waiting_.end()) continue;
        start(running_[slot] = *next, slot, slots[slot]);
        waiting_.erase(next);
      }
      if (running_.empty()) return results;
      const auto [slot, status] = Children::wait_for_one();
      const size_t ended = running_.extract(slot).mapped();
      conclude(ended, status);
      is_stopping |= is_pending(ended);
      results = write();
    }
  }

 private:
  [[nodiscard]] bool is_pending(size_t i) const { return points_[i]["status"] == "pending"; }
  [[nodiscard]] bool is_ready(size_t i) const {
    return !branches_.contains(i) || !is_pending(branches_.at(i).trunk);
  }
  [[nodiscard]] Path folder_of(size_t i) const { return sweep_.output / sweep_.points[i].folder; }
  [[nodiscard]] std::string name_of(size_t i) const {
    return concat("point ", i + 1, "/", points_.size(), ", ", sweep_.points[i].folder);
  }

  // The data may have changed since the trunk was trained, and its checkpoint may be damaged.
  [[nodiscard]] bool differs_only_in_length(size_t i, const std::string& source) const {
    std::vector<std::string> overrides = overrides_of(sweep_, points_[i]);
    overrides.push_back(source);
    std::string obstacle;
    try {
      for (const Change& change : set_up_run(job_, sweep_.config, overrides).changes()) {
        if (!change.is_of_length()) obstacle = change.text();
      }
    } catch (const InputError& error) {
      obstacle = error.what();
    }
    if (!obstacle.empty())
      log::warn(concat(name_of(i), ", cannot branch from its trunk: ", obstacle));
    return obstacle.empty();
  }

  // Branching changes no result, so these overrides are not among the point's settings.
  [[nodiscard]] std::vector<std::string> branching_overrides(size_t i) const {
    if (branches_.contains(i)) {
      const Path from = branch_point(folder_of(branches_.at(i).trunk), branches_.at(i).step);
      if (from.empty() || !list_checkpoints(folder_of(i)).empty()) return {};
      const std::string source = "train.branch_from=" + to_line(fs::absolute(from).string());
      if (!differs_only_in_length(i, source)) return {};
      log::info(concat("  branches from ", from.string()));
      return {source};
    }
    std::vector<int64_t> kept = valid_.at(i).config.checkpoint.keep_at;
    for (const auto& [other, branch] : branches_) {
      if (branch.trunk == i) kept.push_back(branch.step);
    }
    return kept.empty() ? std::vector<std::string>()
                        : std::vector{"checkpoint.keep_at=" + to_line(kept)};
  }

  void start(size_t i, int64_t slot, const std::vector<std::string>& slot_options) const {
    log::info(name_of(i));
    std::vector<std::string> command{prepare_mpirun(!sweep_.mpirun_options.empty()), "-n",
                                     concat(sweep_.points[i].ranks)};
    const std::vector<std::string> train{this_program(), "train", fs::absolute(sweep_.config)};
    // A slot's share of the threads must not meet another value.
    std::vector<std::string> forwarded = forwarding_options();
    if (const auto name = std::ranges::find(forwarded, "OMP_NUM_THREADS");
        name != forwarded.end() && !slot_options.empty())
      forwarded.erase(name - 1, name + 1);
    for (const auto& part : {forwarded, slot_options, sweep_.mpirun_options, train,
                             overrides_of(sweep_, points_[i]), branching_overrides(i)})
      std::ranges::copy(part, std::back_inserter(command));
    fs::create_directories(folder_of(i));
    Children::start(slot, command, folder_of(i) / "train.log");
  }

  void conclude(size_t i, int status) {
    if (status == 0) {
      const RunRecord run = read_run(folder_of(i));
      if ((run.step >= run.config.train.steps || run.has_stopped_early) && !run.awaits_validation)
        points_[i]["status"] = "finished";
      if (const auto change = change_during_sweep(folder_of(i), points_[i]); !change.empty())
        points_[i].update({{"status", "failed"}, {"error", "while the sweep ran, " + change}});
    } else if (!Children::was_signalled()) {
      points_[i].update(
          {{"status", "failed"}, {"error", describe_failure(folder_of(i) / "train.log", status)}});
    }
    if (!is_pending(i)) return take_result(i);
    log::info(name_of(i) + (status == 0 ? ", stopped" : ", stopped without saving"));
  }

  void take_result(size_t i) {
    if (points_[i]["status"] == "failed") {
      log::warn(concat(name_of(i), ", failed: ", points_[i]["error"].get<std::string>()));
    } else {
      add_measurements(finished_[i] = read_run(folder_of(i)), points_[i]);
    }
  }

  [[nodiscard]] Json write() const {
    std::vector<Variant> variants;
    for (const auto& [i, run] : finished_) add_run(variants, sweep_.points[i].label, run);
    return write_results(sweep_.output, points_, std::move(variants));
  }

  Job& job_;
  const Sweep& sweep_;
  Json points_;  // its entries, and the maps below, go by a point's number
  const std::map<size_t, ValidPoint>& valid_;
  const std::map<size_t, Branch>& branches_;
  std::map<size_t, RunRecord> finished_;
  std::vector<size_t> waiting_;
  std::map<int64_t, size_t> running_;  // by slot
};

}  // namespace

std::vector<std::string> overrides_of(const Sweep& sweep, const Json& point) {
  std::vector<std::string> overrides = point["overrides"];
  overrides.push_back("output=" +
                      to_line((sweep.output / point["folder"].get<std::string>()).string()));
  return overrides;
}

Json train_points(Job& job, const Sweep& sweep, Json points,
                  const std::map<size_t, ValidPoint>& valid,
                  const std::map<size_t, Branch>& branches) {
  return SweepRunner(job, sweep, std::move(points), valid, branches).run();
}

}  // namespace conclave
