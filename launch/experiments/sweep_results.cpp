#include "launch/experiments/sweep_results.h"

#include <iomanip>

#include "core/model/spec.h"
#include "launch/experiments/csv.h"

namespace conclave {
namespace {

constexpr std::array columns{"label",
                             "folder",
                             "status",
                             "seed",
                             "ranks",
                             "oversubscribed",
                             "parameters",
                             "active_parameters",
                             "steps",
                             "tokens",
                             "flops",
                             "loss",
                             "val_loss",
                             "tokens_per_second",
                             "scaling_efficiency",
                             "overrides",
                             "error"};

// val_score has a column if any point has one. The swept keys come last.
std::string to_csv(const Json& points) {
  std::vector<std::string> names(columns.begin(), columns.end());
  const auto has_score = [](const Json& point) {
    return !point.value("val_score", Json()).is_null();
  };
  if (std::ranges::any_of(points, has_score))
    names.insert(std::ranges::find(names, "val_loss") + 1, "val_score");
  std::string text;
  for (const std::string& column : names) text += concat(column, ",");
  for (const auto& [key, value] : points.at(0).at("swept").items()) text += key + ",";
  text.back() = '\n';
  for (const Json& point : points) {
    for (const std::string& column : names) text += csv_cell(point.value(column, Json())) + ",";
    for (const Json& value : point.at("swept")) text += csv_cell(value) + ",";
    text.back() = '\n';
  }
  return text;
}

}  // namespace

void add_measurements(const RunRecord& run, Json& point) {
  const ParameterCounts counts = ModelSpec(run.config).counts();
  const auto last = [&](const Curve& curve) {
    return curve.contains(run.step) ? Json(curve.at(run.step)) : Json();
  };
  point.update({{"oversubscribed", run.is_oversubscribed},
                {"parameters", counts.total},
                {"active_parameters", counts.active},
                {"steps", run.step},
                {"tokens", std::llround(run.tokens_at(run.step))},
                {"flops", run.tokens_at(run.step) * run.token_flops()},
                {"loss", last(run.loss)},
                {"val_loss", last(run.val_loss)},
                {"val_score", last(run.val_score)},
                {"tokens_per_second", median_of(run.speeds)}});
  if (!run.config.train.branch_from.empty()) point["branched_from"] = run.config.train.branch_from;
}

Json write_results(const Path& folder, const Json& points, std::vector<Variant> finished) {
  find_efficiencies(finished);
  Json results = {{"format", "conclave-sweep"},
                  {"version", sweep_version},
                  {"points", points},
                  {"summary", Json::array()}};
  for (const Variant& variant : finished) {
    const Json efficiency = variant.efficiency ? Json(*variant.efficiency) : Json();
    const std::vector<double> losses = variant.final_values(&RunRecord::val_loss);
    const std::vector<double> scores = variant.final_values(&RunRecord::val_score);
    results["summary"].push_back({{"label", variant.label},
                                  {"runs", variant.runs.size()},
                                  {"val_loss", mean_of(losses)},
                                  {"val_loss_deviation", deviation_of(losses)},
                                  {"val_score", mean_of(scores)},
                                  {"val_score_deviation", deviation_of(scores)},
                                  {"tokens_per_second", mean_of(variant.speeds())},
                                  {"oversubscribed", variant.runs[0].is_oversubscribed},
                                  {"scaling_efficiency", efficiency}});
    for (Json& point : results["points"]) {
      if (point["label"] == variant.label && point["status"] == "finished")
        point["scaling_efficiency"] = efficiency;
    }
  }
  write_file(folder / "results.json",
             results.dump(1, ' ', false, Json::error_handler_t::replace) + "\n");
  write_file(folder / "results.csv", to_csv(results["points"]));
  return results;
}

std::string tabulate_results(const Json& results) {
  const auto number = [](const Json& value, int decimals) {
    return value.is_number() && std::isfinite(value.get<double>()) ? fixed(value, decimals) : "-";
  };
  const bool has_scores = std::ranges::any_of(
      results["summary"], [&](const Json& row) { return number(row["val_score"], 4) != "-"; });
  std::string table =
      concat("runs  val_loss  deviation", has_scores ? "  val_score  deviation" : "",
             "  tokens/s  efficiency  point\n");
  for (const Json& row : results["summary"]) {
    const std::string scores = concat(std::setw(11), number(row["val_score"], 4), std::setw(11),
                                      number(row["val_score_deviation"], 4));
    table += concat(std::setw(4), row["runs"].get<int>(), std::setw(10), number(row["val_loss"], 4),
                    std::setw(11), number(row["val_loss_deviation"], 4), has_scores ? scores : "",
                    std::setw(10), number(row["tokens_per_second"], 0), std::setw(12),
                    number(row["scaling_efficiency"], 2), "  ", row["label"].get<std::string>(),
                    row["oversubscribed"] == true ? " (more ranks than cores or GPUs)\n" : "\n");
  }
  for (const Json& point : results["points"]) {
    if (point["status"] == "pending")
      table += concat("unfinished: ", point["folder"].get<std::string>(), "\n");
    if (point["status"] != "failed") continue;
    table += concat("failed: ", point["folder"].get<std::string>(), ": ",
                    point["error"].get<std::string>(), "\n");
  }
  return table;
}

}  // namespace conclave
