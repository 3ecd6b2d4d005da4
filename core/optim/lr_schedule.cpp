#include "core/optim/lr_schedule.h"

#include <algorithm>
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

AdamWSpec adamw_spec(const OptimizerConfig& config, bool decays) {
  return {.beta1 = static_cast<float>(config.beta1),
          .beta2 = static_cast<float>(config.beta2),
          .one_minus_beta1 = static_cast<float>(1 - config.beta1),
          .one_minus_beta2 = static_cast<float>(1 - config.beta2),
          .eps = static_cast<float>(config.eps),
          .weight_decay = decays ? static_cast<float>(config.weight_decay) : 0,
          .clip_norm = static_cast<float>(config.clip_norm)};
}

AdamWStep adamw_step(const OptimizerConfig& config, int64_t step, int64_t total_steps) {
  const auto t = static_cast<double>(step);
  return {.lr = static_cast<float>(learning_rate(config, step, total_steps)),
          .first_correction = static_cast<float>(1 / (1 - std::pow(config.beta1, t))),
          .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(config.beta2, t)))};
}

}  // namespace conclave
