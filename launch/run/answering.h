#pragma once

// Has a model answer rows, and scores the answers. All of it is collective.

#include "core/rewards/rewards.h"
#include "core/rewards/scores.h"
#include "launch/data/prompt_file.h"
#include "parallel/generate/generator.h"

namespace conclave {

struct AnswerOptions {
  SamplingOptions sampling;
  int64_t samples = 1;
  int64_t max_tokens = 0;
  int64_t batch = 1;    // sequences at once, on each rank
  int64_t context = 0;  // an answer stops once it has filled this
  float model_temperature = 1;
};

struct Answer {
  // Without the token that ended it, unless that is part of a text that did.
  [[nodiscard]] std::span<const int32_t> tokens() const {
    return std::span(sample.tokens).first(size);
  }
  // For the metrics of a run: its prompt's end, its text, and any reference and reward.
  [[nodiscard]] Json shown(const Tokenizer& tokenizer) const;

  std::shared_ptr<const PromptRow> row;
  Sample sample;
  size_t size = 0;
  std::string text;
  std::optional<double> reward;
};

// The tokens that end any text: the model's own stops, and end-of-text.
std::vector<int32_t> stop_tokens_of(const Tokenizer& tokenizer);

// As valid UTF-8.
std::string text_of(const Tokenizer& tokenizer, std::span<const int32_t> tokens);

// Gives `take` every answer, in order. Returns false if `goes_on` has stopped it.
bool answer_rows(
    const ShardedModel& model, const Tokenizer& tokenizer, const PromptSource& rows,
    const AnswerOptions& options, const std::function<void(Answer)>& take,
    const std::function<bool()>& goes_on = [] { return true; });

// Rewards that the leader computes for all ranks. A failure is an AgreedError.
class Judge {
 public:
  // `job` must outlive it. The rest is as for Rewards.
  Judge(const Job& job, const std::vector<std::string>& names, const std::string& key,
        double timeout);

  // Not collective: only the leader may call it.
  void check(const PromptRow& row) const { rewards_->check(row); }
  // Fills in their rewards.
  void score(std::span<Answer> answers) const;
  // Collective. As Reward::finish.
  void finish() const;
  // What an answer gets that satisfies every reward.
  [[nodiscard]] double full_marks() const { return full_marks_; }

 private:
  const Job& job_;
  double full_marks_;
  std::unique_ptr<Rewards> rewards_;
};

struct ScoredRows {
  Scores scores;
  int64_t cut_off = 0;         // answers that did not end by themselves
  Json shown = Json::array();  // the first sample of the first few rows

  [[nodiscard]] Json describe(const Judge& judge) const;
};

// Returns nothing if `goes_on`, which is told how many rows are done, has stopped it.
std::optional<ScoredRows> score_rows(const ShardedModel& model, const Tokenizer& tokenizer,
                                     const PromptSource& rows, const AnswerOptions& options,
                                     const Judge& judge, int64_t shown,
                                     const std::function<bool(int64_t rows_done)>& goes_on);

}  // namespace conclave
