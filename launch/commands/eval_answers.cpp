#include "launch/commands/answered_file.h"
#include "launch/job/log.h"
#include "launch/run/validation.h"

namespace conclave {
namespace {

// A model, and the rows as its own template writes them.
struct Contestant {
  StoredModel stored;
  PromptFile file;
};

ScoredRows score_model(Job& job, const Contestant& contestant, const ScoringOptions& options,
                       const Judge& judge) {
  const auto& [stored, file] = contestant;
  const InferenceModel loaded = load_for_answers(job, stored);
  ProgressLines progress("answering");
  const ScoredRows scored =
      score_rows(
          loaded.model, *stored.tokenizer, file.read(),
          {options.sampling, options.batching.samples, options.max_tokens, options.batching.batch,
           stored.config.model.context_length},
          judge, 0,
          [&](int64_t done) {
            progress.note(static_cast<double>(done) / static_cast<double>(contestant.file.rows()));
            return true;
          })
          .value();
  if (scored.cut_off > 0) {
    log::warn(concat(stored.path.string(), ": ", plural(scored.cut_off, "answer"),
                     " did not end within the context, or --max-tokens ", options.max_tokens));
  }
  return scored;
}

std::string score_in_words(const Json& fields) {
  const Json& error = fields["standard_error"];
  std::string text =
      concat("score ", fixed(fields["score"], 4), error.is_null() ? "" : " ± " + fixed(error, 4),
             ", over ", plural(fields["rows"], "row"));
  const Json passes = fields.value("pass_at", Json::object());
  for (const auto& [k, chance] : passes.items())
    text += concat(", pass@", k, " ", fixed(chance, 4));
  return text + "\n";
}

}  // namespace

// Both models and all rows are checked first. Only one model is in memory at a time.
std::string eval_answers(Job& job, const EvalOptions& options, Json& result) {
  const ScoringOptions& scoring = options.answers;
  const Judge judge(job, scoring.rewards, "--reward", scoring.timeout);
  const StoredModel first = open_for_decoding(job, options.model);
  const auto with_rows = [&](const StoredModel& stored) {
    return Contestant{stored, open_prompts(job, stored, scoring.file.value(), "--answers",
                                           reading_for(first, options.reading),
                                           std::bind_front(&Judge::check, &judge))};
  };
  const Contestant ours = with_rows(first);
  std::optional<Contestant> theirs;
  if (scoring.against) {
    ModelOptions other = options.model;
    other.path = *scoring.against;
    other.base.clear();
    theirs = with_rows(open_for_decoding(job, other));
    if (theirs->file.numbers_checksum() != ours.file.numbers_checksum())
      throw AgreedError(
          "--against: the two models skip different rows, so their scores do not pair up");
  }

  const ScoredRows scored = score_model(job, ours, scoring, judge);
  const std::optional<ScoredRows> other =
      theirs ? std::optional(score_model(job, *theirs, scoring, judge)) : std::nullopt;
  judge.finish();
  result["step"] = first.step;
  result.update(scored.describe(judge));
  std::string text = score_in_words(result);
  if (!other) return text;
  const Json difference = paired_difference(scored.scores, other->scores);
  result["against"] = other->describe(judge);
  result["difference"] = difference;
  text += concat("against ", scoring.against.value(), ": ", score_in_words(result["against"]),
                 "difference ", fixed(difference["mean"], 4));
  if (const Json& interval = difference["interval"]; !interval.is_null())
    text += concat(", from ", fixed(interval[0], 4), " to ", fixed(interval[1], 4),
                   " with 95% confidence");
  return text + "\n";
}

}  // namespace conclave
