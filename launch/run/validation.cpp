#include "launch/run/validation.h"

#include <numbers>
#include <set>

#include "core/model/objectives/dpo.h"
#include "core/util/portable.h"
#include "launch/data/entry_files.h"
#include "launch/job/log.h"
#include "launch/job/stop_request.h"
#include "launch/run/routing_record.h"

namespace conclave {

// Evaluating this many tokens takes about as long as training on one.
constexpr int64_t evaluated_per_trained = 3;

int64_t Validation::tokens() const {
  int64_t sum = 0;
  for (const ValidationSet& set : sets) sum += set.sequences.epoch_tokens().inputs;
  return sum;
}

std::vector<ChoiceTask> read_tasks(const Job& job, const std::vector<std::string>& files,
                                   const SharedTokenizer& tokenizer, const ModelConfig& model) {
  std::vector<ChoiceTask> tasks;
  if (files.empty()) return tasks;
  for (const std::string& path : files) {
    const Path file = file_of_questions(job, path, "data.choices");
    job.run_with_heartbeat([&] { tasks.emplace_back(file, tokenizer, model); });
  }
  if (tokenizer->is_bytes() && tokenizer->size() != model.vocab_size) {
    log::warn(concat("the questions are read as bytes, but the model has ",
                     plural(model.vocab_size, "token"),
                     ". If it was trained with another tokenizer, its scores mean nothing; name "
                     "that in data.tokenizer"));
  }
  std::set<std::string> names;
  std::map<std::string, std::string> facts;
  for (size_t i = 0; i < tasks.size(); ++i) {
    // Published files are often all named like validation-00000-of-00001.parquet.
    if (!names.insert(tasks[i].name).second) {
      throw AgreedError(
          concat("data.choices: results go by a file's name, and two files are named ",
                 tasks[i].name, ". Rename or link ", files[i]));
    }
    facts[files[i]] = plural(std::ssize(tasks[i].documents.inputs), "token");
    if (tasks[i].cut_short == 0) continue;
    log::warn(concat(files[i], ": the start of ", plural(tasks[i].cut_short, "question"),
                     " is left out, to fit the context of ",
                     plural(model.context_length, "token")));
  }
  job.expect_same(facts);
  return tasks;
}

bool is_validated(const TrainConfig& train, int64_t step) {
  return step == train.steps || (train.eval_every > 0 && step % train.eval_every == 0);
}

void warn_of_long_validation(const Config& config, const Validation& validation) {
  constexpr int64_t negligible_tokens = 10'000;
  const TrainConfig& train = config.train;
  const int64_t times = train.eval_every > 0 ? ceil_div(train.steps, train.eval_every) : 1;
  const int64_t each_time = validation.tokens();
  const int64_t each_step = config.step_tokens();
  const double trained = static_cast<double>(train.steps) * each_step;
  if (each_time <= negligible_tokens ||
      static_cast<double>(times) * each_time <= evaluated_per_trained * trained) {
    return;
  }
  log::warn(concat("validation outweighs training: ", plural(times, "validation"), " of ",
                   plural(each_time, "token"), ", against ", plural(train.steps, "step"), " of ",
                   with_commas(each_step), ". Set train.eval_tokens to evaluate on fewer"));
}

Json bits_per_byte(const Evaluation& evaluation) {
  if (evaluation.bytes == 0) return {};
  return evaluation.loss / std::numbers::ln2 * static_cast<double>(evaluation.tokens) /
         static_cast<double>(evaluation.bytes);
}

Json describe_sets(const std::vector<ValidationSet>& sets, const std::vector<Evaluation>& results) {
  Json described;
  for (size_t i = 0; i < sets.size(); ++i) {
    described[sets[i].name] = {{"loss", results[i].loss},
                               {"bits_per_byte", bits_per_byte(results[i])},
                               {"tokens", results[i].tokens}};
  }
  return described;
}

void ProgressLines::note(double share_done) {
  if (silence_.seconds() < 10) return;
  log::info(concat(activity_, ": ", static_cast<int>(100 * share_done), "%"));
  silence_ = {};
}

namespace {

using GoesOn = std::function<bool(double share_done)>;

// These two add to a line's fields, and return false if they were stopped.
bool validate_pairs(const ShardedModel& model, const Guides& guides,
                    const std::vector<ValidationSet>& sets, const GoesOn& goes_on, Json& fields) {
  const auto describe = [](const std::vector<double>& values, const std::string& prefix) {
    const Tensor margins = at::tensor(values, at::kDouble);
    const auto mean = [](const Tensor& x) {
      return x.to(at::kDouble).cumsum(0)[-1].item<double>() / static_cast<double>(x.numel());
    };
    return Json{{prefix + "loss", mean(DpoObjective::losses_of(margins))},
                {prefix + "reward_margin", mean(margins)},
                {prefix + "reward_accuracy", mean(margins.gt(0))}};
  };
  std::vector<double> all;
  for (const ValidationSet& set : sets) {
    const Documents documents = set.sequences.read_documents(0, set.sequences.per_epoch());
    const std::vector<double> ours = log_likelihoods(model, documents, goes_on);
    if (ours.empty()) return false;
    const std::vector<double> theirs = reference_likelihoods(guides, model, documents, goes_on);
    if (theirs.empty()) return false;
    std::vector<double> margins;
    for (size_t i = 0; i < ours.size(); i += 2)
      margins.push_back(model.config().dpo.beta *
                        (ours[i] - theirs[i] - (ours[i + 1] - theirs[i + 1])));
    if (!set.name.empty()) fields["validation"][set.name] = describe(margins, "");
    std::ranges::copy(margins, std::back_inserter(all));
  }
  if (!all.empty()) fields.update(describe(all, "val_"));
  return true;
}

bool validate_answers(const ShardedModel& model, const Validation& validation,
                      const GoesOn& goes_on, Json& fields) {
  double sum = 0;
  double rows = 0;
  for (const AnswerSet& set : validation.answers) {
    const auto count = static_cast<double>(set.rows.size());
    const std::optional<ScoredRows> scored = score_rows(
        model, *validation.tokenizer, source_of(set.rows), set.options, *set.judge,
        model.config().answers.shown,
        [&](int64_t done) { return goes_on((static_cast<double>(done) + 0.5) / count); });
    if (!scored) return false;
    const Json& own = fields["answers"][set.name] = scored->describe(*set.judge);
    sum += own["score"].get<double>() * count;
    rows += count;
    if (!fields.contains("samples") && !scored->shown.empty()) fields["samples"] = scored->shown;
  }
  if (rows > 0) fields["val_score"] = sum / rows;
  return true;
}

}  // namespace

Json show_answers(const ShardedModel& model, const Validation& validation) {
  const AnswerSet& set = validation.shown.value();
  Json shown = Json::array();
  answer_rows(model, *validation.tokenizer, source_of(set.rows), set.options,
              [&](const Answer& answer) { shown.push_back(answer.shown(*validation.tokenizer)); });
  return shown;
}

// Evaluates in parts that each take about as long as a training step, and checks for a stop signal
// between them. The part size does not depend on the parallel layout, so the sum does not either.
std::optional<ValidationResult> validate(const ShardedModel& model, const Guides& guides,
                                         const Validation& validation, int64_t step,
                                         const StopRequest& stop) {
  const TrainConfig& train = model.config().train;
  const int64_t part = evaluated_per_trained * round_up(train.batch_size, train.micro_batch_size);
  std::optional<TokenRouting> routing;
  const bool has_pairs = model.config().data.row_use == RowUse::pairs;
  const std::span sets = std::span(validation.sets).first(has_pairs ? 0 : validation.sets.size());
  if (step == train.steps && !sets.empty() && model.config().moe.num_experts > 1)
    routing = watch_frequent_tokens(model, validation.sets);
  ProgressLines progress("validating");
  const auto goes_on = [&](double share_done) {
    progress.note(share_done);
    return share_done == 0 || !stop.is_signalled();
  };

  std::vector<Evaluation> results;
  Evaluation all;
  for (const auto& [name, data, token_bytes] : sets) {
    Evaluation& result = results.emplace_back();
    const int64_t total = data.per_epoch();
    for (int64_t first = 0; first < total; first += part) {
      if (!goes_on(static_cast<double>(first) / static_cast<double>(total))) return {};
      result.add(evaluate(model, data.part(first, std::min(part, total - first)), token_bytes,
                          routing ? &*routing : nullptr));
    }
    all.add(result);
  }
  Json fields = Json::object();
  if (!results.empty()) fields["val_loss"] = all.loss;
  if (all.bytes > 0) fields["val_bits_per_byte"] = bits_per_byte(all);
  if (!results.empty() && !validation.sets[0].name.empty())
    fields["validation"] = describe_sets(validation.sets, results);
  for (const ChoiceTask& task : validation.tasks) {
    const std::vector<double> values = log_likelihoods(model, task.documents, goes_on);
    if (values.empty()) return {};
    fields["choices"][task.name] = task.score(values);
  }
  if (has_pairs && !validate_pairs(model, guides, validation.sets, goes_on, fields)) return {};
  if (!validate_answers(model, validation, goes_on, fields)) return {};
  return ValidationResult{
      fields, routing ? describe_routing(model, validation, results, *routing, step) : Json()};
}

}  // namespace conclave
