#include "launch/report/report_page.h"

#include <functional>
#include <set>

#include "launch/report/sections.h"

namespace conclave {
namespace {

using CurveOf = std::function<Curve(const RunRecord&)>;

// The mean and the range over seeds at the steps that all have reached, averaged into at most 200
// points. The groups are single steps at first, where a logarithmic axis has room for them.
Series mean_curve(const Variant& variant, const CurveOf& curve_of, double per_token) {
  std::map<int64_t, std::vector<double>> by_step;
  size_t runs = 0;
  for (const RunRecord& run : variant.runs) {
    const Curve curve = curve_of(run);
    runs += curve.empty() ? 0 : 1;
    for (const auto& [step, value] : curve) by_step[step].push_back(value);
  }
  std::erase_if(by_step, [&](const auto& entry) { return entry.second.size() < runs; });
  Series series{variant.label};
  std::array<std::vector<double>, 4> group;  // as in ChartPoint
  for (size_t seen = 0; const auto& [step, values] : by_step) {
    const auto [low, high] = std::ranges::minmax(values);
    const std::array point{per_token * variant.runs[0].tokens_at(step), mean_of(values), low, high};
    for (size_t i = 0; i < group.size(); ++i) group[i].push_back(point[i]);
    ++seen;
    if (seen < by_step.size() && group[0].size() <= std::min(seen / 8, by_step.size() / 150))
      continue;
    series.points.push_back({mean_of(group[0]), mean_of(group[1]), mean_of(group[2]),
                             mean_of(group[3]), group[0].size() == 1 ? concat("step ", step) : ""});
    group = {};
  }
  return series;
}

class Curves {
 public:
  Curves(const std::vector<Variant>& variants, ReportPage& page)
      : variants_(variants), page_(page) {}

  void by_tokens(const std::string& name, const std::string& title, const std::string& axis,
                 const CurveOf& curve, double y_fit_from = 0) const {
    page_.lines(name + "-by-tokens", title + " against tokens", series(curve, false),
                {"training tokens", axis, y_fit_from});
  }

  void losses(const std::string& name, const std::string& title, const CurveOf& curve) const {
    const std::string axis = lower_case(title) + " (nats)";
    by_tokens(name, title, axis, curve, 0.1);
    if (variants_.size() == 1) return;  // only its axis would differ
    page_.lines(name + "-by-compute", title + " against compute", series(curve, true),
                {"training FLOPs", axis, 0.1});
  }

  // A chart for each validation set or task.
  void by_name(const std::string& name, const std::string& title, const std::string& axis,
               std::map<std::string, Curve> RunRecord::* curves) const {
    std::set<std::string> names;
    for (const Variant& variant : variants_) {
      for (const auto& [own, curve] : variant.runs[0].*curves) names.insert(own);
    }
    for (int number = 1; const std::string& own : names) {
      by_tokens(concat(name, "-", number++), concat(title, " ", own), axis,
                [&](const RunRecord& run) {
                  return (run.*curves).contains(own) ? (run.*curves).at(own) : Curve();
                });
    }
  }

 private:
  [[nodiscard]] std::vector<Series> series(const CurveOf& curve, bool is_by_flops) const {
    std::vector<Series> all;
    all.reserve(variants_.size());
    for (const Variant& variant : variants_)
      all.push_back(mean_curve(variant, curve, is_by_flops ? variant.runs[0].token_flops() : 1));
    return all;
  }

  const std::vector<Variant>& variants_;
  ReportPage& page_;
};

bool is_one_run(const std::vector<Variant>& variants) {
  return variants.size() == 1 && variants[0].runs.size() == 1;
}

void add_curves(const std::vector<Variant>& variants, ReportPage& page) {
  const Curves curves(variants, page);
  page.heading("Loss");
  page.paragraph(
      "Curves are means over seeds, and a band spans the seeds. On linear axes, the first tenth of "
      "a run may lie above the chart. Point at a chart for its values.");
  std::vector<std::string> labels(variants.size());
  std::ranges::transform(variants, labels.begin(), &Variant::label);
  page.open_legend(labels);
  curves.losses("loss", "Training loss", &RunRecord::loss);
  curves.losses("validation-loss", "Validation loss", &RunRecord::val_loss);
  curves.by_tokens("bits-per-byte", "Validation bits per byte", "bits per byte",
                   &RunRecord::bits_per_byte);
  const auto last_values = [&](Curve RunRecord::* curve, const char* axis) {
    std::vector<DotRow> rows;
    rows.reserve(variants.size());
    for (const Variant& variant : variants)
      rows.push_back({variant.label, variant.final_values(curve)});
    return dot_chart(rows, axis, false);
  };
  page.figure("final-validation-loss", "Last validation loss of each seed",
              last_values(&RunRecord::val_loss, "validation loss (nats)"));
  page.figure("final-score", "Last score of each seed",
              last_values(&RunRecord::val_score, "validation score"));
  curves.by_name("set-loss", "Loss on", "validation loss (nats)", &RunRecord::set_losses);
  curves.by_name("set-bits", "Bits per byte on", "bits per byte", &RunRecord::set_bits);
  curves.by_name("accuracy", "Accuracy on", "acc_norm", &RunRecord::accuracies);
  if (!is_one_run(variants)) {
    curves.by_name("score", "Score on", "score", &RunRecord::scores);
    curves.by_name("objective", "Mean of", "mean", &RunRecord::of_objective);
  }

  page.heading("Optimizer");
  curves.by_tokens("learning-rate", "Learning rate", "learning rate", &RunRecord::lr);
  curves.by_tokens("gradient-norm", "Gradient norm", "gradient norm, before clipping",
                   &RunRecord::grad_norm);
  page.close_legend();
}

void add_speeds(const std::vector<Variant>& variants, ReportPage& page) {
  page.heading("Speed");
  std::vector<DotRow> speeds;
  std::vector<DotRow> efficiencies;
  for (const Variant& variant : variants) {
    const RunRecord& run = variant.runs[0];
    speeds.push_back(
        {variant.label + (run.is_oversubscribed ? concat(" (", crowded, ": not scaling)") : ""),
         variant.speeds()});
    if (variant.efficiency)
      efficiencies.push_back({concat(variant.label, " (", plural(run.ranks, "rank"), ")"),
                              {100 * *variant.efficiency}});
  }
  page.figure("throughput", "Throughput",
              dot_chart(speeds, "tokens per second, the median of each run", true));
  page.figure("scaling-efficiency", "Scaling efficiency",
              dot_chart(efficiencies, "speed per rank, in % of that on the fewest ranks", true));
}

}  // namespace

ReportPage make_report(const std::vector<Variant>& variants,
                       const std::vector<std::string>& remarks) {
  ReportPage page;
  for (const std::string& remark : remarks) page.paragraph(remark);
  if (is_one_run(variants)) add_progress(variants[0].runs[0], page);
  for (const auto add : {add_overview, add_scaling_law, add_curves, add_speeds, add_phases,
                         add_experts, add_differing_settings})
    add(variants, page);
  page.finish();
  return page;
}

}  // namespace conclave
