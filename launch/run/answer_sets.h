#pragma once

// The rows that a run answers when it validates.

#include "launch/data/validation_set.h"
#include "launch/run/answering.h"

namespace conclave {

struct AnswerSet {
  std::string name;
  std::vector<PromptRow> rows;
  std::shared_ptr<const Judge> judge;  // null if the answers are only shown
  AnswerOptions options;
};

// Collective. Those of data.answers. `context` is the longest that the model can take.
std::vector<AnswerSet> read_answer_sets(const Job& job, const Config& config,
                                        const SharedTokenizer& tokenizer, const std::string& date,
                                        int64_t context);

// Collective. Validation sets that were read as prompts, for GRPO's `judge`.
std::vector<AnswerSet> held_out_prompts(const Job& job, const Config& config,
                                        const std::vector<ValidationSet>& sets,
                                        const std::shared_ptr<const Judge>& judge);

// The first few questions of a validation set, if it has conversations, pairs or prompts.
std::optional<AnswerSet> questions_to_show(const Config& config, const ValidationSet& set,
                                           const Tokenizer& tokenizer, int64_t context);

}  // namespace conclave
