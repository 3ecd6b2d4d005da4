#include "launch/experiments/run_record.h"

#include <numeric>

#include "core/model/spec.h"
#include "launch/config/print.h"
#include "launch/config/resolve.h"
#include "launch/run/run_folder.h"

namespace conclave {
namespace {

// Older lines have no `tokens`, but their speed gives away the size of a step.
double tokens_so_far(const Json& line, const RunRecord& run) {
  if (line.contains("tokens")) return line["tokens"];
  const Json seconds = line.value("step_seconds", Json());
  const double per_step =
      seconds.is_number()
          ? std::round(seconds.get<double>() * line.at("tokens_per_second").get<double>())
          : static_cast<double>(run.config.train.batch_size * run.config.model.context_length);
  return run.tokens_at(run.step) + per_step * (whole_number(line.at("step")) - run.step);
}

void take_values(const Json& line, int64_t step, RunRecord& run) {
  for (const auto& [key, curve] : {std::pair{"loss", &run.loss},
                                   {"val_loss", &run.val_loss},
                                   {"val_score", &run.val_score},
                                   {"lr", &run.lr},
                                   {"grad_norm", &run.grad_norm},
                                   {"val_bits_per_byte", &run.bits_per_byte}}) {
    if (line.value(key, Json()).is_number()) (*curve)[step] = line[key];
  }
  for (const char* key :
       {"reward", "completion_tokens", "entropy", "flat_group_share", "kl", "reward_margin",
        "val_reward_margin", "reward_accuracy", "val_reward_accuracy"}) {
    if (line.value(key, Json()).is_number()) run.of_objective[key][step] = line[key];
  }
  for (const auto& [group, key, curves] : {std::tuple{"validation", "loss", &run.set_losses},
                                           {"validation", "bits_per_byte", &run.set_bits},
                                           {"choices", "acc_norm", &run.accuracies},
                                           {"answers", "score", &run.scores}}) {
    if (!line.contains(group)) continue;
    for (const auto& [name, fields] : line[group].items()) {
      if (fields.value(key, Json()).is_number()) (*curves)[name][step] = fields[key];
    }
  }
  for (const auto& [key, texts] :
       {std::pair{"samples", &run.samples}, {"completions", &run.completions}}) {
    if (!line.contains(key)) continue;
    for (const Json& answer : line[key])
      std::ignore =
          answer.at("prompt").get<std::string>() + answer.at("completion").get<std::string>();
    if (texts->size() > 1) texts->erase(std::prev(texts->end()));
    (*texts)[step] = line[key];
  }
}

void take_line(const Json& line, RunRecord& run) {
  const double tokens = tokens_so_far(line, run);
  const bool is_first = std::exchange(run.step, whole_number(line.at("step"))) == 0;
  run.tokens[run.step] = tokens;
  run.awaits_validation = line.contains("validation_interrupted");
  run.has_stopped_early = line.contains("stopped_early");
  if (line.contains("at_start")) take_values(line["at_start"], 0, run);
  take_values(line, run.step, run);
  if (std::exchange(run.ranks, whole_number(line.at("ranks"))) != run.ranks) {
    run.speeds.clear();
    run.phases.clear();
  }
  run.is_oversubscribed = line.at("oversubscribed");
  if (!is_first) run.speeds.push_back(line.at("tokens_per_second"));  // the first step warms up
  if (line.contains("phase_seconds")) run.phases.push_back(line["phase_seconds"]);
  run.expert_tokens = line.at("expert_tokens");
}

// Equal for runs of which one is the other scaled, strongly or weakly.
std::string scaling_family(Config config) {
  config.output.clear();
  config.seed = config.train.batch_size = config.train.steps = config.parallel.expert = 0;
  config.parallel.pipeline = config.parallel.context = 1;
  config.parallel.shard_weights = false;
  return to_json(config);
}

}  // namespace

double RunRecord::tokens_at(int64_t logged_step) const {
  const auto next = tokens.upper_bound(logged_step);
  return next == tokens.begin() ? 0 : std::prev(next)->second;
}

double RunRecord::token_flops() const {
  return static_cast<double>(ModelSpec(config).flops_per_token().total());
}

RunRecord read_run(const Path& folder) {
  const Path file = folder / "metrics.jsonl";
  if (!std::filesystem::exists(file))
    reject(folder.string(), ": found no metrics.jsonl; expected a run folder or a sweep folder");
  RunRecord run;  // not braced: if an initializer threw, GCC 14 would free a list of `config` twice
  run.folder = folder;
  run.changes = read_changes(folder);
  run.config = resolve(read_settings(folder / "config.yaml"));
  std::istringstream input(read_file(file, INT64_MAX));
  std::string text;
  for (int64_t number = 1; std::getline(input, text); ++number) {
    if (without_bom(text).find_first_not_of(" \t\r") == std::string::npos) continue;
    if (input.eof() && !Json::accept(text)) break;
    with_json<Json>(text, concat(file.string(), ":", number),
                    [&](const Json& line) { take_line(line, run); });
  }
  return run;
}

std::vector<double> Variant::final_values(Curve RunRecord::* curve) const {
  std::vector<double> values;
  for (const RunRecord& run : runs) {
    if (!(run.*curve).empty()) values.push_back((run.*curve).rbegin()->second);
  }
  return values;
}

std::vector<double> Variant::speeds() const {
  std::vector<double> values;
  for (const RunRecord& run : runs) {
    if (!run.speeds.empty()) values.push_back(median_of(run.speeds));
  }
  return values;
}

void add_run(std::vector<Variant>& variants, const std::string& label, RunRecord run) {
  const auto found = std::ranges::find(variants, label, &Variant::label);
  (found == variants.end() ? variants.emplace_back(Variant{label}) : *found)
      .runs.push_back(std::move(run));
}

void find_efficiencies(std::vector<Variant>& variants) {
  std::map<std::string, std::vector<Variant*>> families;
  for (Variant& variant : variants) {
    if (variant.runs[0].is_oversubscribed || variant.speeds().empty()) continue;
    families[scaling_family(variant.runs[0].config)].push_back(&variant);
  }
  const auto ranks_of = [](const Variant* variant) { return variant->runs[0].ranks; };
  const auto per_rank = [&](const Variant* variant) {
    return mean_of(variant->speeds()) / ranks_of(variant);
  };
  for (const auto& [name, family] : families) {
    const auto [fewest, most] = std::ranges::minmax(family, {}, ranks_of);
    if (ranks_of(fewest) == ranks_of(most)) continue;
    for (Variant* variant : family) variant->efficiency = per_rank(variant) / per_rank(fewest);
  }
}

double mean_of(const std::vector<double>& values) {
  return values.empty() ? NAN : std::reduce(values.begin(), values.end()) / std::ssize(values);
}

double deviation_of(const std::vector<double>& values) {
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return values.size() < 2 ? NAN : std::sqrt(squares / (std::ssize(values) - 1));
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? NAN : (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

Json read_sweep_points(const Path& folder) {
  const Path file = folder / "results.json";
  if (!std::filesystem::exists(file)) return Json::array();
  return with_json_file<Json>(file, [&](const Json& results) {
    if (results.at("format") != "conclave-sweep")
      reject(file.string(), ": this is not a sweep's results");
    if (results.at("version") > sweep_version) {
      reject(file.string(), ": this sweep has a later format version; use a newer Conclave");
    }
    for (const Json& point : results.at("points")) {
      for (const char* key : {"label", "folder", "status"})
        std::ignore = point.at(key).get<std::string>();
    }
    return results["points"];
  });
}

}  // namespace conclave
