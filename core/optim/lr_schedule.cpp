#include "core/optim/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace conclave {

double learning_rate(const OptimizerConfig& config, int64_t step, int64_t total_steps) {
  const auto now = static_cast<double>(step);
  const auto warm = static_cast<double>(config.warmup_steps);
  const auto end = static_cast<double>(total_steps);
  if (now <= warm) return config.lr * now / warm;

  double remaining = 1;  // of the way from min_lr up to lr
  if (config.schedule == LrSchedule::cosine) {
    remaining = 0.5 * (1 + std::cos(std::numbers::pi * (now - warm) / (end - warm)));
  } else if (config.schedule == LrSchedule::wsd) {
    remaining = std::min(1.0, (end - now) / std::min(end - warm, config.decay_fraction * end));
  }
  return remaining == 1 ? config.lr : config.min_lr + (config.lr - config.min_lr) * remaining;
}

}  // namespace conclave
