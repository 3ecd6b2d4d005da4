#include "launch/run/run_setup.h"

#include <set>

#include "core/model/base_format.h"
#include "core/tokenizer/new_tokens.h"
#include "launch/config/print.h"
#include "launch/config/warnings.h"
#include "launch/job/log.h"
#include "launch/run/adapter_base.h"
#include "launch/run/resolver.h"
#include "launch/run/resume_checks.h"
#include "launch/run/run_length.h"
#include "launch/run/teacher.h"
#include "launch/run/tokenizer_choice.h"

namespace conclave {
namespace {

std::map<std::string, std::string> as_written(const Settings& settings) {
  std::map<std::string, std::string> texts;
  for (const auto& [key, setting] : settings) {
    for (const std::string& value : setting.values) {
      texts[key] += concat(texts[key].empty() ? "" : ", ", value);
    }
  }
  return texts;
}

// What a command asks for, before anything is filled in.
struct Invocation {
  Settings settings;
  std::string output;
  bool names_output = false;          // if not, `output` follows the file's name
  std::unique_ptr<RunFolder> folder;  // as in RunSetup
};

// Collective. It locks a folder that is there, so that no other job changes its checkpoints.
Invocation read_invocation(Job& job, const Path& config_file,
                           const std::vector<std::string>& overrides, const std::string& suffix) {
  Invocation asked;
  double timeout = 0;
  job.run_on_all_ranks([&] {
    Settings& settings = asked.settings;
    settings = read_settings(config_file, overrides);
    asked.names_output = settings.contains("output");
    settings.try_emplace("output", Setting{{"runs/" + config_file.stem().string()}});
    asked.output = resolve_only(settings, "output").output + suffix;
    timeout = resolve_only(settings, "parallel.timeout_seconds").parallel.timeout_seconds;
    if (!job.is_leader()) return;
    bool is_there = false;
    with_output_path(asked.output, "output",
                     [&] { is_there = std::filesystem::exists(asked.output); });
    if (is_there) asked.folder = std::make_unique<RunFolder>(asked.output);
  });
  job.set_timeout(timeout);
  job.expect_same(as_written(asked.settings));
  return asked;
}

void require_inputs(const Config& config, const Start& start) {
  if (config.data.train.empty())
    throw AgreedError("data.train is required: name a text file, a folder or a token file");
  if (config.lora.is_on() && start.kind == Start::fresh)
    throw AgreedError("lora.rank needs a model to adapt; name one in train.init_from");
}

// A checkpoint's reference model and its count of tokens hold only for its own objective.
void refuse_other_objective(const Config& config, const Start& start) {
  if (!start.checkpoint) return;
  const Config& before = start.model->config;
  if (before.train.objective == config.train.objective) return;
  throw AgreedError(concat("train.objective is ", value_as_yaml(config, "train.objective"),
                           ", but ", start.model->path.string(), " was trained by ",
                           value_as_yaml(before, "train.objective"),
                           ". Start a new run from it, with train.init_from and another output"));
}

// A sweep resolves the same settings for each of its points.
void warn(const std::vector<std::string>& warnings) {
  static std::set<std::string> said;
  for (const std::string& warning : warnings) {
    if (said.insert(warning).second) log::warn(warning);
  }
}

void check_room_for_completions(const Config& config, const Start& start, int64_t longest_prompt) {
  const int64_t room = config.model.context_length + 1 - longest_prompt;
  if (!config.is_on_policy() || room >= config.completion_limit()) return;
  const std::string fault =
      concat(config.trains_by(ObjectiveChoice::grpo) ? "grpo" : "distill", ".max_tokens is ",
             config.completion_limit(), ", but model.context_length (", config.model.context_length,
             ") leaves ", plural(std::max<int64_t>(1, room), "token"), " after the longest prompt");
  if (start.checkpoint && config.completion_limit() > start.model->config.completion_limit()) {
    throw AgreedError(concat(fault, ". A run keeps its context, so start a new one from this, ",
                             "with train.init_from and another output"));
  }
  warn({fault});
}

// Version 1 has only the configuration to go by.
DataRecord data_of(const Checkpoint& checkpoint) {
  DataRecord record = checkpoint.manifest().data;
  if (!record.sources.empty()) return record;
  DataConfig data = config_of(checkpoint).data;
  if (data.weights.empty()) data.weights = {1};
  for (int64_t i = 0; i < std::min(std::ssize(data.weights), std::ssize(data.train)); ++i) {
    record.sources.push_back({data.train[i], {}, data.weights[i], 0, i});
  }
  return record;
}

// A table of learned positions keeps its shape.
Config filled_by(Config config, const Sequences& data) {
  const int64_t documents = config.sequence_length() / config.model.context_length;
  if (config.model.positions != Positions::learned && !config.is_on_policy())
    config.model.context_length = ceil_div(data.longest(), documents);
  return config;
}

// Collective. Reads, checks and identifies the data, and finds where a checkpoint has got to in it.
DataRecord prepare_data(const Job& job, const Config& config, Datasets& data,
                        Validation& validation, const Checkpoint* checkpoint) {
  job.run_on_all_ranks([&] {
    data.prepare_training(config);
    validation.sets = data.validation_sets(config.model, config.train.eval_tokens);
  });
  DataRecord record = data.identify(job, config.data);
  for (SourceRecord& source : record.sources) {
    make_absolute(source.path);
    source.path = broadcast_text(*job.world(), source.path);  // ranks may work in other folders
  }
  // A place in a shuffled order says nothing of other contents.
  if (checkpoint) {
    record.continue_from(data_of(*checkpoint), checkpoint->manifest().progress.sequences,
                         !config.data.shuffle || !why_reread(*checkpoint, config.data).empty());
  }
  return record;
}

// Collective. Adds the rows that validation answers, and GRPO's reward.
void prepare_answers(const Job& job, RunSetup& setup) {
  const Config& config = setup.config;
  const std::optional<StoredModel>& model = setup.start.model;
  Validation& validation = setup.validation;
  const int64_t context =
      std::max(config.model.context_length, model ? model->longest_context() : 0);
  validation.answers =
      read_answer_sets(job, config, validation.tokenizer, date_of_run(job, config, model), context);
  for (int64_t& longest = setup.config.answers.longest_prompt;
       const AnswerSet& set : validation.answers) {
    for (const PromptRow& row : set.rows) longest = std::max(longest, std::ssize(row.tokens));
  }
  if (config.trains_by(ObjectiveChoice::grpo)) {
    setup.judge = std::make_shared<const Judge>(job, config.grpo.reward, "grpo.reward",
                                                config.answers.timeout_seconds);
    std::ranges::move(held_out_prompts(job, config, validation.sets, setup.judge),
                      std::back_inserter(validation.answers));
  }
  if (validation.answers.empty() && !validation.sets.empty() && !config.train.init_from.empty())
    validation.shown =
        questions_to_show(config, validation.sets[0], *validation.tokenizer, context);
  if (config.is_on_policy()) validation.sets.clear();

  if ((config.checkpoint.keep_best || config.train.patience > 0) && validation.sets.empty() &&
      validation.answers.empty()) {
    throw AgreedError(
        concat(config.checkpoint.keep_best ? "checkpoint.keep_best" : "train.patience",
               " needs a validation loss or score; set data.validation or data.answers"));
  }
}

}  // namespace

RunSetup set_up_run(Job& job, const Path& config_file, const std::vector<std::string>& overrides,
                    const std::string& suffix) {
  Invocation asked = read_invocation(job, config_file, overrides, suffix);
  const Start start = choose_start(job, asked.settings, asked.output);
  const std::optional<StoredModel>& model = start.model;

  // The keys that were left out follow the start's model, and then the data.
  Resolver resolver(job, asked.settings, model);
  Config config = resolver.resolve();
  require_inputs(config, start);
  refuse_other_objective(config, start);
  Validation validation;
  Datasets data = resolver.open_data(config, validation.tokenizer);
  config.output = asked.output;
  job.run_on_all_ranks([&] {
    if (model) check_same_model(config, model->config, model->path.string(), model->origin);
    if (job.is_leader())
      data.warn_of_split(config.data, asked.settings.contains("data.validation_fraction"));
  });

  // The sequences decide the number of steps.
  if (start.checkpoint && data.overflows(config.model))
    refuse_longer_data(*start.checkpoint, data.longest_conversation());
  check_room_for_completions(config, start, data.longest_conversation());
  const DataRecord record = prepare_data(job, config, data, validation, start.checkpoint.get());
  validation.tasks = read_tasks(job, config.data.choices, validation.tokenizer, config.model);
  const Sequences training = data.training_sequences(config, record);
  resolver.set_length(config, last_step(config, training, record, start.progress()));
  warn(warnings_about_settings(resolver.settings(), config));

  // From here on `config` is the run's record.
  start.carry_over(job, config);
  for (auto* paths :
       {&config.data.train, &config.data.validation, &config.data.choices, &config.data.answers})
    std::ranges::for_each(*paths, make_absolute);
  const std::optional<StoredModel> teacher =
      open_teacher(job, config, validation.tokenizer.get(), HubFiles::everything);
  RunSetup setup{.config = config,
                 .chosen_keys = resolver.chosen_keys(),
                 .start = start,
                 .base = start.base(job),
                 .training = training,
                 .validation = validation,
                 .data = record,
                 .teacher = teacher,
                 .teacher_digest = teacher ? record_of(job, *teacher).digest : ""};
  prepare_answers(job, setup);
  setup.folder = std::move(asked.folder);
  if (start.kind == Start::resumed && !asked.names_output)
    refuse_other_data(config.output, setup.changes());
  if (suffix.empty()) warn(warnings_about_schedule(config));
  return setup;
}

std::vector<Change> RunSetup::changes() const {
  if (!start.checkpoint) return {};
  Config before = config_of(*start.checkpoint);
  if (config.train.precision == Precision::automatic) before.train.precision = Precision::automatic;
  std::vector<Change> found = find_changes(before, data_of(*start.checkpoint), config, data);
  if (const std::string& digest = start.checkpoint->manifest().teacher_digest;
      digest != teacher_digest) {
    found.push_back({"distill.teacher", concat(before.distill.teacher, " (digest ", digest, ")"),
                     concat(config.distill.teacher, " (digest ", teacher_digest, ")")});
  }
  const std::string cause = why_reread(*start.checkpoint, config.data);
  for (Change& change : found) {
    if (change.key != "data.train" || cause.empty()) continue;
    change.is_reread = true;
    change.remark = concat("Either the files have changed, or ", cause,
                           ". Some rows may repeat, and others be passed over");
  }
  return found;
}

Config RunSetup::as_filled() const { return filled_by(config, training); }

Manifest RunSetup::manifest() const {
  BaseRecord named = base;
  if (config.lora.is_on()) named.format = name_formats(ModelSpec(config).parameters);
  return {.config_json = to_json(config),
          .tokenizer = validation.tokenizer,
          .shapes = stored_shapes(config),
          .data = data,
          .base = named,
          .teacher_digest = teacher_digest};
}

Config resolve_run_config(const Job& job, const Settings& settings) {
  const std::optional<StoredModel> model = planned_model(job, settings);
  Resolver resolver(job, settings, model);
  Config config = resolver.resolve();
  if (config.train.epochs == 0) resolver.set_length(config, config.train.steps);
  const bool is_named = settings.contains("data.tokenizer");
  if (!resolver.settings().contains("model.vocab_size") &&
      (!config.data.train.empty() || is_named)) {
    // Only with bytes does the answer depend on what kind of files the data is.
    SharedTokenizer tokenizer = choose_tokenizer(job, is_named, {}, config.data);
    job.run_on_all_ranks([&] { tokenizer = with_new_tokens(tokenizer, config.data.new_tokens); });
    DataConfig dated = config.data;
    dated.date = date_of_run(job, config, {});
    config.model.vocab_size =
        tokenizer->is_bytes() && !config.data.train.empty()
            ? Datasets(job, dated, tokenizer).implied_vocab_size().value_or(config.model.vocab_size)
            : tokenizer->size();
  }
  warn(warnings_about_settings(resolver.settings(), config));
  if (!config.distill.teacher.empty()) open_teacher(job, config, nullptr, HubFiles::settings);
  return config;
}

PlannedRun resolve_on_data(const Job& job, const Settings& settings) {
  const std::optional<StoredModel> model = planned_model(job, settings);
  Resolver resolver(job, settings, model);
  Config config = resolver.resolve();
  Validation validation;
  Datasets data = resolver.open_data(config, validation.tokenizer);
  const DataRecord record = prepare_data(job, config, data, validation, nullptr);
  const Sequences training = data.training_sequences(config, record);
  resolver.set_length(config, last_step(config, training, record, {}));
  if (!config.distill.teacher.empty())
    open_teacher(job, config, validation.tokenizer.get(), HubFiles::settings);
  return {config, filled_by(config, training)};
}

}  // namespace conclave
