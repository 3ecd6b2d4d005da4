#include "launch/run/validation.h"

#include "core/util/portable.h"
#include "launch/job/log.h"

namespace conclave {

// Evaluating this many tokens takes about as long as training on one.
constexpr int64_t evaluated_per_trained = 3;

bool is_validated(const TrainConfig& train, int64_t step) {
  return step == train.steps || (train.eval_every > 0 && step % train.eval_every == 0);
}

void warn_of_long_validation(const Config& config, const Sequences& validation) {
  constexpr int64_t negligible_tokens = 10'000;
  const TrainConfig& train = config.train;
  const int64_t times = train.eval_every > 0 ? ceil_div(train.steps, train.eval_every) : 1;
  const int64_t each_time = validation.epoch_tokens().inputs;
  const int64_t each_step = train.batch_size * config.model.context_length;
  const double trained = static_cast<double>(train.steps) * each_step;
  if (each_time <= negligible_tokens ||
      static_cast<double>(times) * each_time <= evaluated_per_trained * trained) {
    return;
  }
  log::warn(concat("validation outweighs training: ", plural(times, "validation"), " of ",
                   plural(each_time, "token"), ", against ", plural(train.steps, "step"), " of ",
                   with_commas(each_step), ". Set train.eval_tokens to evaluate on fewer"));
}

// Evaluates in parts that each take about as long as a training step, and checks for a stop signal
// between them. The part size does not depend on the parallel layout, so the sum does not either.
std::optional<double> validate(Trainer& trainer, const TrainConfig& train, const Sequences& data,
                               const StopRequest& stop) {
  constexpr double seconds_between_lines = 10;
  const int64_t part = evaluated_per_trained * round_up(train.batch_size, train.micro_batch_size);
  const int64_t total = data.per_epoch();
  const auto targets = static_cast<double>(data.epoch_tokens().trained);
  double loss = 0;
  Stopwatch silence;
  for (int64_t first = 0; first < total; first += part) {
    if (first > 0 && stop.is_signalled()) return {};
    if (silence.seconds() > seconds_between_lines) {
      log::info(concat("validating: ", 100 * first / total, "%"));
      silence = {};
    }
    const Evaluation found = trainer.evaluate(data.part(first, std::min(part, total - first)));
    loss += found.loss * (static_cast<double>(found.tokens) / targets);
  }
  return loss;
}

}  // namespace conclave
