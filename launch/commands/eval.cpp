#include "core/chat/date.h"
#include "launch/commands/answered_file.h"
#include "launch/data/datasets.h"
#include "launch/job/log.h"
#include "launch/run/inference_model.h"
#include "launch/run/stored_model.h"
#include "launch/run/validation.h"

namespace conclave {
namespace {

struct EvalSets {
  std::vector<ValidationSet> sets;
  bool has_changed = false;  // they are a run's own, but not what it was validated on
};

// Collective. Nothing for a model that has no record of it.
DataIdentity validated_on(const Job& job, const StoredModel& stored) {
  DataIdentity identity;
  job.run_on_all_ranks([&] {
    if (stored.origin == Origin::checkpoint)
      identity = Checkpoint(stored.path).manifest().data.validation;
  });
  return identity;
}

// The context of `read_as` grows to hold conversations that are longer than the run's own.
EvalSets open_sets(const Job& job, const EvalOptions& options, const StoredModel& stored,
                   ModelConfig& read_as) {
  const Config& config = stored.config;
  if (!options.names.empty() &&
      (options.names.size() != options.data.size() || std::ranges::count(options.names, "") > 0)) {
    throw AgreedError(
        concat("--names needs one name for each of the ", options.data.size(), " paths of --data"));
  }
  DataConfig source = config.data;
  if (std::exchange(source.row_use, RowUse::conversations) != RowUse::conversations &&
      options.data.empty()) {
    throw AgreedError(
        concat(options.model.path, " was validated on pairs or prompts, which have no ",
               "cross-entropy. Name what to measure with --answers, --data or --choices"));
  }
  if (!options.data.empty()) {
    source.validation = options.data;
    source.validation_names = options.names;
  }
  options.reading.apply_to(source);
  source.truncate = options.truncate.value_or(config.data.truncate);
  source.token_type = options.token_type.value_or(config.data.token_type);
  source.packing = options.packing.value_or(config.data.packing);
  source.date = config.data.date.empty() ? broadcast_text(*job.world(), today()) : config.data.date;
  if (!source.validation.empty()) source.train.clear();
  Datasets datasets(job, source, stored.tokenizer,
                    options.data.empty() ? "data.validation" : "--data", SettingsFrom::row_flags);
  if (options.reading.columns) datasets.check_column_names(job);
  if (!options.model.context_length && !options.data.empty() && !source.truncate) {
    read_as.context_length = std::clamp(datasets.longest_conversation(), read_as.context_length,
                                        stored.longest_context());
  }
  std::vector<ValidationSet> sets;
  job.run_on_all_ranks([&] {
    sets = datasets.validation_sets(read_as, options.data.empty() ? config.train.eval_tokens : 0);
  });
  if (sets.empty())
    throw AgreedError(options.model.path + " has no validation set; name one with --data");
  if (!options.data.empty()) return {sets};
  const DataIdentity before = validated_on(job, stored);
  const DataIdentity now = datasets.identify(job, source).validation;
  if (before.tokens == 0 || before == now) return {sets};
  log::warn(concat("the validation data has changed since ", options.model.path,
                   " was trained: it had ", plural(before.tokens, "token"), ", and has ",
                   with_commas(now.tokens),
                   " with another checksum. This loss does not compare with the run's val_loss, ",
                   "and may be of data that was trained on"));
  return {sets, true};
}

std::string loss_in_words(const Evaluation& result) {
  const Json bits = bits_per_byte(result);
  return concat("loss ", fixed(result.loss, 6), ", perplexity ", fixed(std::exp(result.loss), 3),
                ", over ", plural(result.tokens, "token"),
                bits.is_null() ? "" : concat(", ", fixed(bits, 4), " bits per byte"), "\n");
}

// These two add to the JSON result, and return the same in words.

std::string measure_loss(const ShardedModel& model, const std::vector<ValidationSet>& sets,
                         Json& result) {
  std::vector<Evaluation> each;
  Evaluation all;
  std::string text;
  for (const ValidationSet& set : sets) {
    all.add(each.emplace_back(evaluate(model, set.sequences, set.token_bytes)));
    if (!set.name.empty()) text += concat(set.name, ": ", loss_in_words(each.back()));
  }
  result.update({{"loss", all.loss},
                 {"val_loss", all.loss},
                 {"perplexity", std::exp(all.loss)},
                 {"bits_per_byte", bits_per_byte(all)},
                 {"tokens", all.tokens},
                 {"expert_tokens", all.expert_tokens}});
  if (!text.empty()) result["validation"] = describe_sets(sets, each);
  return loss_in_words(all) + text;
}

std::string measure_choices(const ShardedModel& model, const ChoiceTask& task, Json& result) {
  ProgressLines progress("scoring");
  const std::vector<double> values = log_likelihoods(model, task.documents, [&](double done) {
    progress.note(done);
    return true;
  });
  result.update(task.score(values));
  result["log_likelihoods"] = task.by_question(values);
  std::string text;
  for (const std::string key : {"acc", "acc_norm"}) {
    const Json& error = result[key + "_stderr"];
    text += concat(key, " ", fixed(result[key], 4), error.is_null() ? "" : " ± " + fixed(error, 4),
                   ", ");
  }
  return concat(text, "over ", plural(result["rows"], "question"), "\n");
}

std::string measure_likelihoods(Job& job, const EvalOptions& options, Json& result) {
  StoredModel stored = open_model(job, options.model);
  ModelConfig read_as = stored.config.model;
  read_as.context_length = options.model.context_length.value_or(read_as.context_length);
  EvalSets data;
  std::vector<ChoiceTask> tasks;
  if (!options.choices || !options.data.empty()) data = open_sets(job, options, stored, read_as);
  if (options.choices) {
    const Path file = file_of_questions(job, *options.choices, "--choices");
    read_as.context_length = options.model.context_length.value_or(stored.longest_context());
    tasks = read_tasks(job, {file}, stored.tokenizer, read_as);
  }
  int64_t& context = stored.config.model.context_length;
  context = std::max(context, read_as.context_length);

  const InferenceModel loaded(job, stored.config, stored.weights);
  result["step"] = stored.step;
  std::string text;
  if (!data.sets.empty()) text += measure_loss(loaded.model, data.sets, result);
  if (data.has_changed) {
    result["data_changed"] = true;
    text += "This is other data than the run was validated on.\n";
  }
  if (!tasks.empty()) text += measure_choices(loaded.model, tasks[0], result);
  return text;
}

}  // namespace

void eval(Job& job, const EvalOptions& options) {
  if (options.answers.file && options.choices)
    throw AgreedError("--answers and --choices both report `rows`; give one at a time");
  Json result;
  std::string text;
  if (!options.answers.file || !options.data.empty())
    text += measure_likelihoods(job, options, result);
  if (options.answers.file) text += eval_answers(job, options, result);
  job.print(options.model.json ? to_line(result) + "\n" : text);
}

}  // namespace conclave
