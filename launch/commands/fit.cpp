#include <iomanip>

#include "launch/commands/commands.h"
#include "launch/experiments/scaling_law.h"
#include "launch/job/job.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

Json describe_run(const Observation& run) {
  Json fields = {{"parameters", run.parameters},
                 {"tokens", run.tokens},
                 {"flops", run.flops},
                 {"val_loss", run.loss}};
  if (run.experts > 0) fields["experts"] = run.experts;
  return fields;
}

Json describe_held_out(const LawFit& fitted) {
  if (fitted.held_out.empty()) return {};
  Json runs = Json::array();
  std::vector<double> errors;
  for (const Observation& run : fitted.held_out) {
    const double predicted = fitted.without_held_out(run);
    runs.emplace_back(describe_run(run))
        .update({{"predicted", predicted}, {"error", predicted / run.loss - 1}});
    errors.push_back(std::abs(predicted / run.loss - 1));
  }
  return {
      {"mean_error", mean_of(errors)}, {"worst_error", std::ranges::max(errors)}, {"runs", runs}};
}

// One for each number of experts, the best first.
Json describe_optima(const LawFit& fitted, double flops, std::vector<std::string>& warnings) {
  std::vector<Observation> likes = fitted.largest_by_experts();
  std::ranges::sort(likes, {},
                    [&](const Observation& like) { return fitted.law.best_run(flops, like).loss; });
  Json optima = Json::array();
  for (const Observation& like : likes) {
    Json& optimum = optima.emplace_back(describe_run(fitted.law.best_run(flops, like)));
    for (const auto& [name, size] :
         {std::pair{"parameters", &Observation::parameters}, {"tokens", &Observation::tokens}}) {
      optimum["intervals"][name] =
          fitted.interval([&](const ScalingLaw& law) { return law.best_run(flops, like).*size; });
    }
  }
  if (const double reach = flops / std::ranges::max(likes, {}, &Observation::flops).flops;
      reach > 100) {
    warnings.push_back(concat("--flops is ", std::setprecision(3), reach,
                              " times the largest run's, where the law may not hold"));
  }
  return optima;
}

Json describe_fit(const FitOptions& options) {
  std::vector<std::string> warnings;
  std::vector<Observation> runs;
  for (const std::string& path : options.inputs) {
    for (Observation& run : read_observations(path, warnings)) {
      if (!run.label.empty()) run.label += concat(" in ", path);  // two sweeps may use one label
      runs.push_back(std::move(run));
    }
    if (std::ssize(runs) > most_observations)
      reject("a fit takes at most ", with_commas(most_observations), " runs");
  }
  std::ranges::for_each(warnings, log::warn);
  const auto logged = std::ssize(warnings);
  const LawFit fitted(runs);
  std::ranges::copy(fitted.warnings, std::back_inserter(warnings));
  Json result;
  for (const auto& [name, member] : fitted.coefficients()) result[name] = fitted.law.*member;
  for (const auto& [name, member] : fitted.coefficients())
    result["intervals"][name] = fitted.interval(member);
  result.update({{"formula", fitted.formula()},
                 {"runs", fitted.runs.size()},
                 {"held_out", describe_held_out(fitted)}});
  if (options.flops) {
    const Json optima = describe_optima(fitted, *options.flops, warnings);
    result.update({{"optimum", optima[0]}, {"optima", optima}});
  }
  std::for_each(warnings.begin() + logged, warnings.end(), log::warn);
  result["warnings"] = warnings;
  return result;
}

std::string fit_in_words(const Json& result) {
  const auto number = [](const Json& value) {
    return concat(std::setprecision(4), value.get<double>());
  };
  const auto range = [&](const Json& ends) {
    return concat(number(ends[0]), " to ", number(ends[1]));
  };
  const auto percent = [](const Json& share) { return fixed(100 * share.get<double>(), 2) + "%"; };
  std::string text = concat(result["formula"].get<std::string>(), ", from ",
                            plural(result["runs"], "run"), "\n\n       estimate   95% interval\n");
  for (const auto& [name, ends] : result["intervals"].items())
    text += concat(std::left, std::setw(7), name, std::setw(11), number(result[name]), range(ends),
                   "\n");
  if (const Json& held_out = result["held_out"]; !held_out.is_null()) {
    text += concat("\nHeld out: ", plural(std::ssize(held_out["runs"]), "run"),
                   " with the most FLOPs. A fit to the rest is off there by ",
                   percent(held_out["mean_error"]), " on average, and by at most ",
                   percent(held_out["worst_error"]), ".\n");
  }
  for (const Json& best : result.value("optima", Json::array())) {
    text += concat("\nThe best run for ", number(best["flops"]), " FLOPs",
                   result.contains("gamma")
                       ? " with " + plural(std::llround(best["experts"].get<double>()), "expert")
                       : "",
                   " reaches a loss of ", number(best["val_loss"]), ":\n");
    for (const char* size : {"parameters", "tokens"})
      text +=
          concat("  ", number(best[size]), " ", size, " (", range(best["intervals"][size]), ")\n");
  }
  return text;
}

}  // namespace

void fit(Job& job, const FitOptions& options) {
  std::string text;
  job.run_with_heartbeat([&] {
    if (!job.is_leader()) return;
    const Json result = describe_fit(options);
    text = options.json ? to_line(result) + "\n" : fit_in_words(result);
  });
  job.print(text);
}

}  // namespace conclave
