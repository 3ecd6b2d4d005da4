#include "core/data/choices/scoring.h"

#include <cmath>

#include "core/chat/jinja/strings.h"
#include "core/tokenizer/encoder.h"

namespace conclave {
namespace {

struct Scored {
  std::vector<int32_t> tokens;  // the query's, and then the choice's
  int64_t targets;              // how many are the choice's
};

// The choice's tokens are those that the whole text has past the query's count. White space at the
// query's end goes with the choice, as a tokenizer would join it to the next word.
Scored encode_pair(Encoder& encoder, const Tokenizer& tokenizer, const std::string& query,
                   const std::string& choice) {
  const std::vector<int32_t>& before = tokenizer.vocabulary().before;
  std::vector<int32_t> tokens = before;
  std::vector<int32_t> whole = before;
  encoder.encode_part(jinja::strip_right(query), tokens);
  encoder.encode_part(concat(query, " ", choice), whole);
  const int64_t targets = std::ssize(whole) - std::ssize(tokens);
  if (tokens.empty()) tokens.push_back(tokenizer.end_of_text());
  if (targets > 0) tokens.insert(tokens.end(), whole.end() - targets, whole.end());
  return {tokens, targets};
}

}  // namespace

ChoiceTask::ChoiceTask(const Path& file, const SharedTokenizer& tokenizer, const ModelConfig& model)
    : name(file.filename().string()), questions(read_questions(file)) {
  name.resize(std::min(name.size(), name.find('.', 1)));
  Encoder encoder(tokenizer);
  for (const Question& question : questions) {
    bool is_cut = false;
    for (const std::string& choice : question.choices) {
      const auto [tokens, targets] = encode_pair(encoder, *tokenizer, question.query, choice);
      if (targets < 1 || targets > model.context_length) {
        reject(question.where, ": a choice has ", plural(std::max<int64_t>(0, targets), "token"),
               ", but needs from 1 to the context's ", model.context_length);
      }
      if (const auto [least, most] = std::ranges::minmax(tokens);
          least < 0 || most >= model.vocab_size)
        reject(question.where, ": this row needs a token that the model does not have");
      const int64_t length = std::min(std::ssize(tokens) - 1, model.context_length);
      is_cut |= length < std::ssize(tokens) - 1;
      documents.lengths.push_back(length);
      documents.inputs.insert(documents.inputs.end(), tokens.end() - length - 1, tokens.end() - 1);
      documents.targets.insert(documents.targets.end(), length - targets, -1);
      documents.targets.insert(documents.targets.end(), tokens.end() - targets, tokens.end());
    }
    cut_short += is_cut ? 1 : 0;
  }
}

Json ChoiceTask::score(std::span<const double> log_likelihoods) const {
  const auto rows = static_cast<double>(questions.size());
  Json scores;
  for (const bool is_normalised : {false, true}) {
    double right = 0;
    for (auto next = log_likelihoods.begin(); const Question& question : questions) {
      std::vector<double> values;
      values.reserve(question.choices.size());
      for (const std::string& choice : question.choices)
        values.push_back(
            *next++ / (is_normalised ? static_cast<double>(jinja::count_characters(choice)) : 1));
      right += std::ranges::max_element(values) - values.begin() == question.gold ? 1 : 0;
    }
    const double share = right / rows;
    const std::string key = is_normalised ? "acc_norm" : "acc";
    scores[key] = share;
    scores[key + "_stderr"] = rows > 1 ? Json(std::sqrt(share * (1 - share) / (rows - 1))) : Json();
  }
  scores["rows"] = questions.size();
  return scores;
}

Json ChoiceTask::by_question(std::span<const double> log_likelihoods) const {
  Json lists = Json::array();
  for (const Question& question : questions) {
    lists.push_back(log_likelihoods.first(question.choices.size()));
    log_likelihoods = log_likelihoods.subspan(question.choices.size());
  }
  return lists;
}

}  // namespace conclave
