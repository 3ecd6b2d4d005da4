#include <iomanip>
#include <set>

#include "launch/experiments/scaling_law.h"
#include "launch/report/sections.h"

namespace conclave {
namespace {

std::string size_and_length(const Observation& run) {
  return concat(with_prefix(run.parameters), " parameters, ", with_prefix(run.tokens), " tokens");
}

std::vector<Series> runs_and_frontiers(const LawFit& fitted, std::vector<Series>& best_sizes) {
  constexpr int steps = 40;
  constexpr double reach = 10;  // beyond the largest run
  std::vector<Series> all{{"runs", {}, Series::Style::markers}};
  for (const Observation& run : fitted.runs)
    all[0].points.push_back({.x = run.flops, .y = run.loss, .remark = size_and_length(run)});
  std::ranges::sort(all[0].points, {}, &ChartPoint::x);
  const double least = all[0].points.front().x;
  const double most = all[0].points.back().x * reach;
  for (const Observation& like : fitted.largest_by_experts()) {
    const std::string which =
        fitted.varies_experts ? " with " + plural(std::llround(like.experts), "expert") : "";
    Series& frontier = all.emplace_back(Series{"frontier" + which, {}, Series::Style::line});
    Series& sizes = best_sizes.emplace_back(Series{"best size" + which, {}, Series::Style::line});
    for (int step = 0; step <= steps; ++step) {
      const double flops = least * std::pow(most / least, static_cast<double>(step) / steps);
      const Observation best = fitted.law.best_run(flops, like);
      const auto [low, high] =
          fitted.interval([&](const ScalingLaw& law) { return law.best_run(flops, like).loss; });
      frontier.points.push_back({flops, best.loss, low, high, size_and_length(best)});
      sizes.points.push_back(
          {.x = flops, .y = best.parameters, .remark = with_prefix(best.tokens) + " tokens"});
    }
  }
  return all;
}

void add_fit(const LawFit& fitted, ReportPage& page) {
  page.paragraph(concat(fitted.formula(), ", from ", plural(std::ssize(fitted.runs), "run"), "."));
  std::vector<TableRow> rows{{""}, {"Estimate"}, {"95% interval"}};
  for (const auto& [name, member] : fitted.coefficients()) {
    const auto [low, high] = fitted.interval(member);
    rows[0].emplace_back(name);
    rows[1].push_back(concat(std::setprecision(4), fitted.law.*member));
    rows[2].push_back(concat(std::setprecision(3), low, " to ", high));
  }
  page.table(rows);
  if (!fitted.held_out.empty()) {
    const Observation& run = fitted.held_out[0];
    page.paragraph(concat("A fit that leaves out the largest runs (", fitted.held_out.size(),
                          " of them)", " predicts ", fixed(fitted.without_held_out(run), 4),
                          " for ", run.label, ", which reached ", fixed(run.loss, 4), "."));
  }
  for (const std::string& warning : fitted.warnings) page.paragraph("Note: " + warning + ".");
  std::vector<Series> best_sizes{{"runs", {}, Series::Style::markers}};
  for (const Observation& run : fitted.runs)
    best_sizes[0].points.push_back({.x = run.flops, .y = run.parameters, .remark = run.label});
  page.figure("scaling-law", "The lowest loss for each budget, with its 95% interval",
              line_chart(runs_and_frontiers(fitted, best_sizes),
                         {"training FLOPs", "validation loss (nats)", 0, true}));
  page.figure("best-size", "The size that reaches it",
              line_chart(best_sizes, {"training FLOPs", "parameters", 0, true}));
}

}  // namespace

void add_scaling_law(const std::vector<Variant>& variants, ReportPage& page) {
  const std::vector<Observation> runs = observations_of(variants);
  std::set<double> sizes;
  std::set<double> lengths;
  for (const Observation& run : runs) {
    sizes.insert(run.parameters);
    lengths.insert(run.tokens);
  }
  if (sizes.size() < 2 || lengths.size() < 2) return;
  page.heading("Scaling law");
  try {
    add_fit(LawFit(runs), page);
  } catch (const InputError& error) {
    page.paragraph(concat("There is none, because ", error.what(), "."));
  }
}

}  // namespace conclave
