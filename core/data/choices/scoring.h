#pragma once

// Scores multiple-choice questions by the likelihood of each choice, as lm-evaluation-harness does.

#include "core/config.h"
#include "core/data/batch_source.h"
#include "core/data/choices/choice_rows.h"
#include "core/tokenizer/tokenizer.h"
#include "core/util/json.h"

namespace conclave {

struct ChoiceTask {
  // A query that is too long for `context_length` loses its start.
  ChoiceTask(const Path& file, const SharedTokenizer& tokenizer, const ModelConfig& model);

  // acc and acc_norm with their standard errors, and the number of rows. `log_likelihoods` has a
  // value for each of `documents`.
  [[nodiscard]] Json score(std::span<const double> log_likelihoods) const;
  // Those values, as a list for each question.
  [[nodiscard]] Json by_question(std::span<const double> log_likelihoods) const;

  std::string name;  // the file's, without its extensions
  std::vector<Question> questions;
  Documents documents;  // one for each choice of each question; only the choice has targets
  int64_t cut_short = 0;
};

}  // namespace conclave
