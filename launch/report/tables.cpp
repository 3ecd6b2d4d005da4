#include <iomanip>
#include <set>

#include "core/model/spec.h"
#include "launch/config/print.h"
#include "launch/config/settings.h"
#include "launch/report/sections.h"

namespace conclave {
namespace {

std::string with_spread(const std::vector<double>& values) {
  if (values.empty()) return "";
  return fixed(mean_of(values), 4) +
         (values.size() > 1 ? "\u00a0±\u00a0" + fixed(deviation_of(values), 4) : "");
}

TableRow labels_after(const std::string& corner, const std::vector<Variant>& variants) {
  TableRow row{corner};
  for (const Variant& variant : variants) row.push_back(variant.label);
  return row;
}

}  // namespace

void add_overview(const std::vector<Variant>& variants, ReportPage& page) {
  std::vector<TableRow> rows{{"Run", "Seeds", "Parameters", "Active", "Step", "FLOPs", "Loss",
                              "Validation loss", "Ranks", "Tokens/s", "Efficiency"}};
  for (const Variant& variant : variants) {
    const RunRecord& run = variant.runs[0];
    const ParameterCounts counts = ModelSpec(run.config).counts();
    const RunRecord& slowest = *std::ranges::min_element(variant.runs, {}, &RunRecord::step);
    const int64_t step = slowest.step;
    rows.push_back(
        {variant.label, concat(variant.runs.size()), with_commas(counts.total),
         with_commas(counts.active), concat(step, "/", run.config.train.steps),
         concat(std::setprecision(3), slowest.tokens_at(step) * run.token_flops()),
         with_spread(variant.final_values(&RunRecord::loss)),
         with_spread(variant.final_values(&RunRecord::val_loss)), concat(run.ranks),
         variant.speeds().empty() ? "" : with_commas(std::llround(mean_of(variant.speeds()))),
         run.is_oversubscribed ? crowded
         : variant.efficiency  ? fixed(100 * *variant.efficiency, 0) + "%"
                               : ""});
  }
  page.table(rows);
  page.paragraph(
      "Losses are the last that were logged, in nats, with their standard deviation over seeds.");
}

void add_phases(const std::vector<Variant>& variants, ReportPage& page) {
  page.heading("Time by phase");
  std::map<std::string, std::vector<std::vector<double>>> seconds;  // by phase and variant
  TableRow order;
  for (size_t i = 0; i < variants.size(); ++i) {
    for (const RunRecord& run : variants[i].runs) {
      for (const Json& step : run.phases) {
        for (const auto& [phase, value] : step.items()) {
          if (seconds.try_emplace(phase, variants.size()).second) order.push_back(phase);
          if (value.is_number()) seconds[phase][i].push_back(value);
        }
      }
    }
  }
  if (order.empty()) return page.paragraph("No step has been timed by phase yet.");
  std::vector<TableRow> rows{labels_after("Milliseconds per step", variants)};
  std::vector<double> totals(variants.size());
  for (const auto& [phase, by_variant] : seconds) {
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += median_of(by_variant[i]);
  }
  for (const std::string& phase : order) {
    TableRow& row = rows.emplace_back(TableRow{phase});
    for (size_t i = 0; i < totals.size(); ++i) {
      const double own = median_of(seconds[phase][i]);
      row.push_back(totals[i] > 0
                        ? concat(fixed(1e3 * own, 2), " (", fixed(100 * own / totals[i], 0), "%)")
                        : "");
    }
  }
  page.table(rows);
}

void add_differing_settings(const std::vector<Variant>& variants, ReportPage& page) {
  if (variants.size() < 2) return;
  page.heading("Settings that differ");
  std::vector<Settings> all;
  all.reserve(variants.size());
  for (const Variant& variant : variants)
    all.push_back(parse_settings(to_json(variant.runs[0].config), ""));
  std::set<std::string> keys;
  for (const Settings& settings : all) {
    for (const auto& [key, setting] : settings) keys.insert(key);
  }
  keys.erase("output");
  std::vector<TableRow> rows{labels_after("Key", variants)};
  for (const std::string& key : keys) {
    TableRow row{key};
    for (Settings& settings : all) {
      std::string& cell = row.emplace_back();
      for (const std::string& value : settings[key].values)
        cell += concat(cell.empty() ? "" : ", ", value);
    }
    if (std::set(row.begin() + 1, row.end()).size() > 1) rows.push_back(row);
  }
  rows.size() > 1 ? page.table(rows) : page.paragraph("None.");
}

}  // namespace conclave
