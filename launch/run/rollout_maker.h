#pragma once

#include "launch/run/answering.h"
#include "launch/run/run_setup.h"
#include "parallel/train/trainer.h"

namespace conclave {

// Samples a step's completions from the trainer's own weights, and under GRPO scores them.
class RolloutMaker {
 public:
  // Collective. Refuses rows that the reward cannot score. `setup` must outlive it.
  RolloutMaker(const Job& job, const RunSetup& setup);

  // Collective. For the trainer's next step. A reward that fails is an AgreedError, and leaves the
  // trainer as it was. So does a signal to `stop`, for which this returns nothing.
  [[nodiscard]] std::optional<Rollouts> make(Trainer& trainer, const StopRequest* stop = nullptr);
  // For that step's line of metrics.
  [[nodiscard]] const Json& fields() const { return fields_; }

 private:
  // Scores the answers, and returns each one's advantage.
  [[nodiscard]] std::vector<double> judge(std::vector<Answer>& answers);
  [[nodiscard]] Rollouts deal(std::span<const Answer> answers,
                              std::span<const double> advantages) const;

  const RunSetup& setup_;
  const Config& config_;
  int64_t samples_;
  Json fields_;
};

}  // namespace conclave
