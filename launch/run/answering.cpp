#include "launch/run/answering.h"

#include <ATen/ops/zeros.h>

#include <deque>

#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

// The answers that are scored together. The ranks meet once for each such batch.
constexpr size_t scored_at_once = 64;

bool is_stop(int32_t token, const PromptRow& row, std::span<const int32_t> stops) {
  return token == row.end_token || std::ranges::count(stops, token) > 0;
}

// Each token has at least a byte, so an end that has just appeared lies within that many tokens.
bool has_end_text(const Tokenizer& tokenizer, const PromptRow& row,
                  std::span<const int32_t> tokens) {
  const std::span recent = tokens.last(std::min(tokens.size(), row.end_text.size()));
  return !recent.empty() && text_of(tokenizer, recent).find(row.end_text) != std::string::npos;
}

// The first or the last of its characters, if it is long.
std::string shortened_text(const std::string& text, bool keeps_end) {
  constexpr size_t most = 2000;
  if (text.size() <= most) return text;
  size_t cut = keeps_end ? text.size() - most : most;
  while ((text[cut] & 0xc0) == 0x80) --cut;
  return keeps_end ? "…" + text.substr(cut) : text.substr(0, cut) + "…";
}

}  // namespace

std::vector<int32_t> stop_tokens_of(const Tokenizer& tokenizer) {
  std::vector<int32_t> stops = HfMetadata::of(tokenizer).stop_tokens();
  stops.push_back(tokenizer.end_of_text());
  return stops;
}

std::string text_of(const Tokenizer& tokenizer, std::span<const int32_t> tokens) {
  Utf8Stream stream;
  std::string text;
  for (const int32_t token : tokens) text += stream.push(tokenizer.vocabulary().tokens.at(token));
  return text + stream.finish();
}

Json Answer::shown(const Tokenizer& tokenizer) const {
  Json fields = {{"prompt", shortened_text(text_of(tokenizer, row->tokens), /*keeps_end=*/true)},
                 {"completion", shortened_text(text, /*keeps_end=*/false)}};
  if (row->answer) fields["answer"] = shortened_text(*row->answer, /*keeps_end=*/false);
  if (reward) fields["reward"] = *reward;
  return fields;
}

bool answer_rows(const ShardedModel& model, const Tokenizer& tokenizer, const PromptSource& rows,
                 const AnswerOptions& options, const std::function<void(Answer)>& take,
                 const std::function<bool()>& goes_on) {
  const std::vector<int32_t> stops = stop_tokens_of(tokenizer);
  std::deque<std::shared_ptr<const PromptRow>> open;
  const auto next = [&]() -> std::optional<GenerationRequest> {
    std::optional<NumberedPrompt> numbered = rows();
    if (!numbered) return {};
    const auto row =
        open.emplace_back(std::make_shared<const PromptRow>(std::move(numbered->second)));
    // The last token is only drawn, so it needs no place in the context.
    return GenerationRequest{
        .prompt = row->tokens,
        .row = numbered->first,
        .samples = options.samples,
        .max_tokens = std::min(options.max_tokens, options.context + 1 - std::ssize(row->tokens)),
        .has_ended = [&, row](std::span<const int32_t> tokens) {
          return is_stop(tokens.back(), *row, stops) || has_end_text(tokenizer, *row, tokens);
        }};
  };
  const auto finish = [&](Sample sample) {
    Answer answer{open.front(), std::move(sample)};
    const PromptRow& row = *answer.row;
    const std::vector<int32_t>& tokens = answer.sample.tokens;
    answer.size = tokens.size() - (!tokens.empty() && is_stop(tokens.back(), row, stops) ? 1 : 0);
    answer.text = text_of(tokenizer, answer.tokens());
    if (!row.end_text.empty()) answer.text = answer.text.substr(0, answer.text.find(row.end_text));
    if (answer.sample.number == options.samples - 1) open.pop_front();
    take(std::move(answer));
  };
  const int64_t choices = std::min(model.spec().model.vocab_size, tokenizer.size());
  return Generator(model, {options.sampling, choices, options.model_temperature}, options.batch)
      .run(next, finish, goes_on);
}

Judge::Judge(const Job& job, const std::vector<std::string>& names, const std::string& key,
             double timeout)
    : job_(job), full_marks_(static_cast<double>(names.size())) {
  job.run_on_all_ranks([&] {
    if (job.is_leader()) rewards_ = std::make_unique<Rewards>(names, key, timeout);
  });
}

void Judge::score(std::span<Answer> answers) const {
  if (answers.empty()) return;
  const Tensor all = at::zeros({std::ssize(answers)}, at::kDouble);
  const std::span values(pointer<double>(all), answers.size());
  job_.run_with_heartbeat([&] {
    for (size_t i = 0; rewards_ && i < answers.size(); ++i)
      values[i] = rewards_->score(*answers[i].row, answers[i].text, answers[i].tokens());
  });
  job_.world()->all_reduce(all)->wait();
  for (size_t i = 0; i < answers.size(); ++i) answers[i].reward = values[i];
}

void Judge::finish() const {
  job_.run_with_heartbeat([&] {
    if (rewards_) rewards_->finish();
  });
}

Json ScoredRows::describe(const Judge& judge) const {
  Json fields = scores.describe(judge.full_marks());
  fields["cut_off"] = cut_off;
  return fields;
}

std::optional<ScoredRows> score_rows(const ShardedModel& model, const Tokenizer& tokenizer,
                                     const PromptSource& rows, const AnswerOptions& options,
                                     const Judge& judge, int64_t shown,
                                     const std::function<bool(int64_t rows_done)>& goes_on) {
  ScoredRows result{.scores = {options.samples}};
  std::vector<Answer> waiting;
  const auto score_waiting = [&] {
    judge.score(waiting);
    for (const Answer& answer : std::exchange(waiting, {})) {
      result.scores.rewards.push_back(answer.reward.value());
      result.cut_off += answer.sample.has_ended ? 0 : 1;
      if (answer.sample.number == 0 && std::ssize(result.shown) < shown)
        result.shown.push_back(answer.shown(tokenizer));
    }
  };
  // The first answer is scored at once, so that a faulty program costs little.
  int64_t done = 0;
  const auto take = [&](Answer answer) {
    waiting.push_back(std::move(answer));
    if (++done == 1 || waiting.size() == scored_at_once) score_waiting();
  };
  if (!answer_rows(model, tokenizer, rows, options, take,
                   [&] { return goes_on(done / options.samples); }))
    return {};
  score_waiting();
  return result;
}

}  // namespace conclave
