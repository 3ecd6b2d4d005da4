#include "launch/config/warnings.h"

#include <cmath>
#include <iomanip>

#include "core/fields.h"
#include "core/util/home.h"
#include "core/util/text.h"
#include "launch/config/print.h"

namespace conclave {

std::vector<std::string> warnings_about_settings(const Settings& settings, const Config& config) {
  std::vector<std::string> warnings;
  warnings.reserve(settings.blank.size());
  for (const auto& [key, origin] : settings.blank) {
    warnings.push_back(concat(origin, ": ", key, " has no value, so it takes its default, ",
                              value_as_yaml(config, key), ". Write null if that is meant"));
  }
  for (const auto& [key, setting] : settings) {
    if (!is_path_key(key)) continue;
    for (const std::string& path : setting.values) {
      if (const std::string warning = home_warning(path); !warning.empty())
        warnings.push_back(concat(key, ": ", warning));
    }
  }
  return warnings;
}

std::vector<std::string> warnings_about_schedule(const Config& config) {
  const OptimizerConfig& optimizer = config.optimizer;
  const int64_t steps = config.train.steps;
  const int64_t left = steps - optimizer.warmup_steps;
  const bool decays = optimizer.schedule != LrSchedule::constant;
  if (left < 0 || (left == 0 && decays)) {
    const double reached = static_cast<double>(steps) / static_cast<double>(optimizer.warmup_steps);
    return {concat("optimizer.warmup_steps is ", optimizer.warmup_steps, " and train.steps is ",
                   steps, ", so the learning rate ends at ", std::setprecision(3), 100 * reached,
                   "% of optimizer.lr", decays ? ", and never decays" : "")};
  }
  const int64_t wanted = std::llround(optimizer.decay_fraction * static_cast<double>(steps));
  if (optimizer.schedule == LrSchedule::wsd && left < wanted) {
    return {concat("optimizer.decay_fraction asks for a decay of ", plural(wanted, "step"),
                   ", but optimizer.warmup_steps (", optimizer.warmup_steps, ") leaves it ", left,
                   " of train.steps (", steps, ")")};
  }
  return {};
}

}  // namespace conclave
