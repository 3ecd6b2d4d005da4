#include "launch/experiments/report_page.h"

#include <iomanip>
#include <set>

#include "core/model/spec.h"
#include "launch/config/print.h"
#include "launch/config/settings.h"
#include "launch/experiments/charts.h"

namespace conclave {
namespace {

constexpr const char* opening = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Conclave report</title><style>
body { font: 15px/1.4 sans-serif; color: #000; background: #fff; max-width: 1160px; margin: 1em auto; padding: 0 1em }
figure { display: inline-block; vertical-align: top; margin: 0 1em 1em 0; max-width: 100% }
figure > svg { max-width: 100%; height: auto }
figcaption { font-weight: bold; overflow-wrap: anywhere; max-width: 560px }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; border-bottom: 1px solid #ccc; text-align: right }
th:first-child { text-align: left }
</style></head><body><h1>Conclave report</h1>
)";

constexpr const char* crowded = "more ranks than cores or GPUs";

using Row = std::vector<std::string>;

std::string table(const std::vector<Row>& rows) {
  std::string html = "<table>";
  for (size_t i = 0; i < rows.size(); ++i) {
    html += "<tr>";
    for (size_t j = 0; j < rows[i].size(); ++j) {
      const char* tag = i == 0 || j == 0 ? "th" : "td";
      html += concat("<", tag, ">", escaped(rows[i][j]), "</", tag, ">");
    }
    html += "</tr>\n";
  }
  return html + "</table>\n";
}

std::string with_spread(const std::vector<double>& values) {
  if (values.empty()) return "";
  return fixed(mean_of(values), 4) +
         (values.size() > 1 ? "\u00a0±\u00a0" + fixed(deviation_of(values), 4) : "");
}

Row labels_after(const std::string& corner, const std::vector<Variant>& variants) {
  Row row{corner};
  for (const Variant& variant : variants) row.push_back(variant.label);
  return row;
}

std::string overview(const std::vector<Variant>& variants) {
  std::vector<Row> rows{{"Run", "Seeds", "Parameters", "Active", "Step", "FLOPs", "Loss",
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
  return table(rows) +
         "<p>Losses are the last that were logged, in nats, with their standard deviation over "
         "seeds.</p>";
}

// The mean over seeds at the steps that all have reached, averaged into at most 200 points.
Series mean_curve(const Variant& variant, Curve RunRecord::* curve, double per_token) {
  std::map<int64_t, std::vector<double>> by_step;
  size_t runs = 0;
  for (const RunRecord& run : variant.runs) {
    runs += (run.*curve).empty() ? 0 : 1;
    for (const auto& [step, value] : run.*curve) by_step[step].push_back(value);
  }
  std::erase_if(by_step, [&](const auto& entry) { return entry.second.size() < runs; });
  Series series{variant.label};
  std::vector<double> tokens;
  std::vector<double> values;
  for (const auto& [step, at_step] : by_step) {
    tokens.push_back(variant.runs[0].tokens_at(step));
    values.push_back(mean_of(at_step));
    if (tokens.size() <= by_step.size() / 200 && step != by_step.rbegin()->first) continue;
    series.points.emplace_back(per_token * mean_of(std::exchange(tokens, {})),
                               mean_of(std::exchange(values, {})));
  }
  return series;
}

std::string phase_table(const std::vector<Variant>& variants) {
  std::map<std::string, std::vector<std::vector<double>>> seconds;  // by phase and variant
  Row order;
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
  if (order.empty()) return "<p>No step has been timed by phase yet.</p>";
  std::vector<Row> rows{labels_after("Milliseconds per step", variants)};
  std::vector<double> totals(variants.size());
  for (const auto& [phase, by_variant] : seconds) {
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += median_of(by_variant[i]);
  }
  for (const std::string& phase : order) {
    Row& row = rows.emplace_back(Row{phase});
    for (size_t i = 0; i < totals.size(); ++i) {
      const double own = median_of(seconds[phase][i]);
      row.push_back(totals[i] > 0
                        ? concat(fixed(1e3 * own, 2), " (", fixed(100 * own / totals[i], 0), "%)")
                        : "");
    }
  }
  return table(rows);
}

std::string differing_settings(const std::vector<Variant>& variants) {
  std::vector<Settings> all;
  all.reserve(variants.size());
  for (const Variant& variant : variants)
    all.push_back(parse_settings(to_json(variant.runs[0].config), ""));
  std::set<std::string> keys;
  for (const Settings& settings : all) {
    for (const auto& [key, setting] : settings) keys.insert(key);
  }
  keys.erase("output");
  std::vector<Row> rows{labels_after("Key", variants)};
  for (const std::string& key : keys) {
    Row row{key};
    for (Settings& settings : all) {
      std::string& cell = row.emplace_back();
      for (const std::string& value : settings[key].values)
        cell += concat(cell.empty() ? "" : ", ", value);
    }
    if (std::set(row.begin() + 1, row.end()).size() > 1) rows.push_back(row);
  }
  return rows.size() > 1 ? table(rows) : "<p>None.</p>";
}

class Builder {
 public:
  explicit Builder(const std::vector<Variant>& variants) : variants_(variants) {}

  void add_losses(const std::string& name, const std::string& title, Curve RunRecord::* curve) {
    std::vector<Series> by_tokens;
    std::vector<Series> by_flops;
    for (const Variant& variant : variants_) {
      by_tokens.push_back(mean_curve(variant, curve, 1));
      by_flops.push_back(mean_curve(variant, curve, variant.runs[0].token_flops()));
    }
    const std::string axis = lower_case(title) + " (nats)";
    add(name + "-by-tokens", title + " against tokens",
        line_chart(by_tokens, {"training tokens", axis, false, 0.1}));
    add(name + "-by-compute", title + " against compute",
        line_chart(by_flops, {"training FLOPs", axis, false, 0.1}));
  }

  void add_final_losses() {
    std::vector<DotRow> rows;
    rows.reserve(variants_.size());
    for (const Variant& variant : variants_)
      rows.push_back({variant.label, variant.final_values(&RunRecord::val_loss)});
    add("final-validation-loss", "Last validation loss of each seed",
        dot_chart(rows, "validation loss (nats)", false));
  }

  void add_speeds() {
    std::vector<DotRow> speeds;
    std::vector<DotRow> efficiencies;
    for (const Variant& variant : variants_) {
      const RunRecord& run = variant.runs[0];
      speeds.push_back(
          {variant.label + (run.is_oversubscribed ? concat(" (", crowded, ": not scaling)") : ""),
           variant.speeds()});
      if (variant.efficiency)
        efficiencies.push_back({concat(variant.label, " (", plural(run.ranks, "rank"), ")"),
                                {100 * *variant.efficiency}});
    }
    add("throughput", "Throughput",
        dot_chart(speeds, "tokens per second, the median of each run", true));
    add("scaling-efficiency", "Scaling efficiency",
        dot_chart(efficiencies, "speed per rank, in % of that on the fewest ranks", true));
  }

  void add_load_maps() {
    for (size_t i = 0; i < variants_.size(); ++i) {
      const RunRecord& run = variants_[i].runs[0];
      add(concat("load-", i + 1),
          concat(variants_[i].label, ": step ", run.step, ", seed ", run.config.seed),
          load_map(run.expert_tokens));
    }
  }

  ReportPage page{opening};

 private:
  void add(const std::string& name, const std::string& caption, const std::string& chart) {
    if (chart.empty()) return;
    page.charts[name] = chart;
    page.html +=
        concat("<figure><figcaption>", escaped(caption), "</figcaption>", chart, "</figure>");
  }

  const std::vector<Variant>& variants_;
};

}  // namespace

ReportPage make_report(const std::vector<Variant>& variants,
                       const std::vector<std::string>& remarks) {
  Builder builder(variants);
  std::string& html = builder.page.html;
  for (const std::string& remark : remarks) html += concat("<p>", escaped(remark), "</p>\n");
  html += overview(variants) +
          "<h2>Loss</h2><p>Curves are means over seeds. The first tenth of a run may lie above the "
          "chart.</p>";
  builder.add_losses("loss", "Training loss", &RunRecord::loss);
  builder.add_losses("validation-loss", "Validation loss", &RunRecord::val_loss);
  builder.add_final_losses();
  html += "<h2>Speed</h2>";
  builder.add_speeds();
  html += "<h2>Time by phase</h2>" + phase_table(variants) + "<h2>Load by layer and expert</h2>";
  builder.add_load_maps();
  html += "<h2>Settings that differ</h2>" + differing_settings(variants) + "</body></html>\n";
  return builder.page;
}

}  // namespace conclave
