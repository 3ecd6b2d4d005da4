#pragma once

#include "core/data/choices/scoring.h"
#include "core/util/stopwatch.h"
#include "launch/data/validation_set.h"
#include "launch/job/job.h"
#include "launch/run/answer_sets.h"
#include "parallel/train/evaluation.h"
#include "parallel/train/guides.h"

namespace conclave {

class StopRequest;

// What a run is measured on.
struct Validation {
  std::vector<ValidationSet> sets;
  std::vector<ChoiceTask> tasks;
  std::vector<AnswerSet> answers;
  std::optional<AnswerSet> shown;  // for a fine-tune that has no scored answers
  SharedTokenizer tokenizer;

  [[nodiscard]] bool is_empty() const {
    return sets.empty() && tasks.empty() && answers.empty() && !shown;
  }
  // That one validation reads from the sets.
  [[nodiscard]] int64_t tokens() const;
};

// Collective. Reads and tokenizes files of multiple-choice questions.
std::vector<ChoiceTask> read_tasks(const Job& job, const std::vector<std::string>& files,
                                   const SharedTokenizer& tokenizer, const ModelConfig& model);

// Whether validation runs after this step.
bool is_validated(const TrainConfig& train, int64_t step);

// Warns if the run would spend longer on validation than on training.
void warn_of_long_validation(const Config& config, const Validation& validation);

// Null if the length of the text is not known.
Json bits_per_byte(const Evaluation& evaluation);

// Each named set's loss, bits per byte and tokens, by its name.
Json describe_sets(const std::vector<ValidationSet>& sets, const std::vector<Evaluation>& results);

// Logs how far a long evaluation has come, every ten seconds.
class ProgressLines {
 public:
  explicit ProgressLines(std::string activity) : activity_(std::move(activity)) {}
  void note(double share_done);

 private:
  std::string activity_;
  Stopwatch silence_;
};

struct ValidationResult {
  Json fields;   // for the step's line of metrics
  Json routing;  // the contents of routing.json after the last step, and otherwise null
};

// Collective. Returns nullopt if a stop signal interrupts it.
std::optional<ValidationResult> validate(const ShardedModel& model, const Guides& guides,
                                         const Validation& validation, int64_t step,
                                         const StopRequest& stop);

// Collective. The answers to `validation.shown`, as a line's `samples`.
Json show_answers(const ShardedModel& model, const Validation& validation);

}  // namespace conclave
