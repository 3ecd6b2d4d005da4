#include "launch/run/run_length.h"

#include <cmath>

#include "core/fields.h"
#include "launch/job/job.h"

namespace conclave {

int64_t last_step(const Config& config, const Sequences& data, const DataRecord& record,
                  const Progress& done) {
  const TrainConfig& train = config.train;
  if (train.epochs == 0 && train.tokens == 0) return train.steps;
  const auto per_epoch = static_cast<double>(data.per_epoch());
  double wanted = train.epochs * per_epoch;
  int64_t read = record.read_of_mix(done.sequences);
  // Tokens become sequences at the mix's mean length, which gives the same step at every resume.
  if (train.tokens > 0) {
    read = done.sequences - record.mix_start;
    int64_t tokens = train.tokens;
    if (record.mix_start > 0) {
      const int64_t so_far = done.sequences * config.sequence_length() - done.unfilled;
      tokens -= so_far - data.count_tokens(record.mix_start, read).inputs;
    }
    wanted =
        static_cast<double>(tokens) / static_cast<double>(data.epoch_tokens().inputs) * per_epoch;
  }
  const double left = wanted * (1 - 1e-12) - static_cast<double>(read);
  const double step = static_cast<double>(done.step) +
                      std::ceil(std::max(left, 0.0) / static_cast<double>(train.batch_size));
  if (step > most_steps) {
    throw AgreedError(concat(train.epochs > 0 ? "train.epochs" : "train.tokens",
                             " asks for more than ", with_commas(most_steps), " steps"));
  }
  return static_cast<int64_t>(step);
}

}  // namespace conclave
