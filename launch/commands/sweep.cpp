#include <fstream>

#include "launch/config/print.h"
#include "launch/experiments/child.h"
#include "launch/experiments/sweep_file.h"
#include "launch/experiments/sweep_results.h"
#include "launch/log.h"
#include "launch/run_setup.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

double flops_per_step(const Config& config) { return RunRecord{config}.flops_per_step(); }

// Each point's entry in the results. One whose settings do not fit together has failed already.
Json plan_points(const Job& job, const Sweep& sweep) {
  const Settings base = read_settings(sweep.config);
  Json points = Json::array();
  std::optional<double> budget;
  for (const SweepPoint& point : sweep.points) {
    Json& entry = points.emplace_back(Json{{"label", point.label},
                                           {"folder", point.folder},
                                           {"status", "pending"},
                                           {"ranks", point.ranks},
                                           {"overrides", Json::array()}});
    Settings settings = base;
    const auto assign = [&](const Assignment& one) {
      entry["overrides"].push_back(one.text());
      apply_override(settings, one.text(), one.origin);
    };
    std::ranges::for_each(point.assignments, assign);
    if (!settings.contains("data.train"))
      reject("data.train is required: add data.train=PATH to the command");
    try {
      const Config config = foresee_config(job, settings);
      if (sweep.kind == SweepKind::weak_scaling) {
        assign({"train.batch_size", concat(config.train.batch_size * point.ranks), "weak_scaling"});
      } else if (sweep.kind == SweepKind::equal_compute) {
        if (!budget) budget = config.train.steps * flops_per_step(config);
        assign({"train.steps",
                concat(std::max(1LL, std::llround(*budget / flops_per_step(config)))),
                "equal_compute"});
      }
      entry.update(
          {{"seed", config.seed}, {"config", Json::parse(to_json(foresee_config(job, settings)))}});
    } catch (const InputError& error) {
      entry.update({{"status", "failed"}, {"error", error.what()}});
    }
  }
  if (std::ranges::none_of(points,
                           [](const Json& entry) { return entry["status"] == "pending"; })) {
    reject(points[0]["error"].get<std::string>());
  }
  return points;
}

// A point that has finished keeps its result, unless it no longer stands for the same run.
void keep_finished(const Path& folder, Json& points) {
  for (const Json& earlier : read_sweep_points(folder)) {
    const auto point = std::ranges::find(points, earlier["folder"],
                                         [](const Json& entry) { return entry["folder"]; });
    const Path run = folder / earlier["folder"].get<std::string>();
    if (point == points.end() || earlier["status"] != "finished" || !fs::exists(run)) continue;
    const auto same_config = [&] {
      const Settings settings = parse_settings(to_line(earlier.value("config", Json())),
                                               (folder / "results.json").string());
      return point->value("config", Json()) == Json::parse(to_json(resolve(settings)));
    };
    if (earlier.value("ranks", Json()) != (*point)["ranks"] || !same_config()) {
      reject(run.string(), " finished with other settings; remove it, or choose another output");
    }
    (*point)["status"] = "finished";
  }
}

std::string describe_failure(const Path& log, int status) {
  if (status == 127) return "cannot start mpirun; put it on the PATH, as scripts/env does";
  std::ifstream input(log);
  for (std::string line; std::getline(input, line);) {
    if (const size_t at = line.find("error: "); at != std::string::npos) return line.substr(at + 7);
  }
  return concat("the job ended with status ", status, "; see ", log.string());
}

void train_point(const Sweep& sweep, Json& point) {
  const Path folder = sweep.output / point["folder"].get<std::string>();
  std::vector<std::string> command{"mpirun", "-n", concat(point["ranks"])};
  if (sweep.threads)
    command.insert(command.end(), {"-x", concat("OMP_NUM_THREADS=", *sweep.threads)});
  std::ranges::copy(sweep.mpirun_options, std::back_inserter(command));
  command.insert(command.end(),
                 {fs::read_symlink("/proc/self/exe"), "train", fs::absolute(sweep.config)});
  for (const Json& text : point["overrides"]) command.push_back(text);
  command.push_back("output=" + to_line(folder.string()));
  fs::create_directories(folder);
  if (const int status = run_child(command, folder / "train.log"); status != 0) {
    point.update({{"status", "failed"}, {"error", describe_failure(folder / "train.log", status)}});
  } else if (read_run(folder).step >= point["config"]["train"]["steps"]) {
    point["status"] = "finished";
  }
}

}  // namespace

bool sweep(Job& job, const SweepOptions& options) {
  if (job.world()->size() > 1)
    throw AgreedError("sweep starts mpirun for each point; run it without mpirun");
  const Sweep sweep = read_sweep(options.file, options.overrides);
  Json points = plan_points(job, sweep);
  const FileHandle lock = lock_folder(sweep.output);
  keep_finished(sweep.output, points);

  std::vector<Variant> finished;
  Json results = write_results(sweep.output, points, finished);
  for (size_t i = 0; i < points.size(); ++i) {
    Json& point = points[i];
    const std::string name =
        concat("point ", i + 1, "/", points.size(), ", ", sweep.points[i].folder);
    if (point["status"] == "pending") {
      log::info(name);
      train_point(sweep, point);
    }
    if (point["status"] == "pending") {
      log::info(name + ", saved and stopped; the same command goes on from there");
      break;
    }
    if (point["status"] == "failed") {
      log::warn(concat(name, ", failed: ", point["error"].get<std::string>()));
    } else {
      RunRecord run = read_run(sweep.output / sweep.points[i].folder);
      add_measurements(run, point);
      add_run(finished, sweep.points[i].label, std::move(run));
    }
    results = write_results(sweep.output, points, finished);
  }
  job.print(options.json ? to_line(results) + "\n" : tabulate_results(results));
  log::info(
      concat("the results are in ", (sweep.output / "results.csv").string(), " and results.json"));
  return std::ranges::none_of(points,
                              [](const Json& point) { return point["status"] == "failed"; });
}

}  // namespace conclave
