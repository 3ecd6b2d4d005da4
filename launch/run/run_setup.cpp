#include "launch/run/run_setup.h"

#include <set>

#include "launch/config/print.h"
#include "launch/config/warnings.h"
#include "launch/data/tokenizer_choice.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

// A run's record must still find its inputs when it is used from another folder.
void make_absolute(std::string& path) {
  if (!path.empty() && !path.starts_with('~')) path = fs::absolute(path).string();
}

// Resolves one key alone, for keys that are needed before the others can be.
Config resolve_only(const Settings& settings, const std::string& key) {
  return resolve(settings.contains(key) ? Settings{{key, settings.at(key)}} : Settings{});
}

std::map<std::string, std::string> as_written(const Settings& settings) {
  std::map<std::string, std::string> texts;
  for (const auto& [key, setting] : settings) {
    for (const std::string& value : setting.values) {
      texts[key] += concat(texts[key].empty() ? "" : ", ", value);
    }
  }
  return texts;
}

// A sweep resolves the same settings for each of its points.
void warn(const std::vector<std::string>& warnings) {
  static std::set<std::string> said;
  for (const std::string& warning : warnings) {
    if (said.insert(warning).second) log::warn(warning);
  }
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

}  // namespace

std::vector<Change> RunSetup::changes() const {
  if (!checkpoints.found) return {};
  Config before = config_of(*checkpoints.found);
  if (config.train.precision == Precision::automatic) before.train.precision = Precision::automatic;
  return find_changes(before, data_of(*checkpoints.found), config, data);
}

Manifest RunSetup::manifest() const {
  Manifest common{.config_json = to_json(config), .tokenizer = tokenizer, .data = data};
  for (const ModelSpec spec(config); const ParameterInfo& info : spec.parameters) {
    common.shapes[info.name] = info.shape;
  }
  return common;
}

Config resolve_run_config(const Job& job, Settings settings) {
  Config config;
  job.run_on_all_ranks([&] { config = resolve_only(settings, "train.init_from"); });
  if (!config.train.init_from.empty()) {
    const StoredModel base = open_model(job, config.train.init_from, HubFiles::settings);
    job.run_on_all_ranks(
        [&] { inherit_model(settings, base.config, base.path.string(), base.origin); });
  }
  job.run_on_all_ranks([&] { config = resolve(settings); });
  const bool is_named = settings.contains("data.tokenizer");
  if (settings.contains("model.vocab_size") || (config.data.train.empty() && !is_named)) {
    warn(warnings_about_settings(settings, config));
    return config;
  }

  // Only with bytes does the answer depend on what kind of files the data is.
  const SharedTokenizer tokenizer = choose_tokenizer(job, is_named, {}, config.data);
  config.model.vocab_size = tokenizer->is_bytes() && !config.data.train.empty()
                                ? Datasets(job, config.data, tokenizer)
                                      .implied_vocab_size()
                                      .value_or(config.model.vocab_size)
                                : tokenizer->size();
  warn(warnings_about_settings(settings, config));
  return config;
}

RunSetup set_up_run(Job& job, const Path& config_file, const std::vector<std::string>& overrides,
                    const std::string& suffix) {
  Settings settings;
  std::string output;
  std::string init_from;
  double timeout = 0;
  std::unique_ptr<RunFolder> folder;
  job.run_on_all_ranks([&] {
    settings = read_settings(config_file, overrides);
    settings.try_emplace("output", Setting{{"runs/" + config_file.stem().string()}});
    output = resolve_only(settings, "output").output + suffix;
    init_from = resolve_only(settings, "train.init_from").train.init_from;
    timeout = resolve_only(settings, "parallel.timeout_seconds").parallel.timeout_seconds;
    if (!job.is_leader()) return;
    bool is_there = false;
    with_output_path(output, "output", [&] { is_there = fs::exists(output); });
    if (is_there) folder = std::make_unique<RunFolder>(output);
  });
  job.set_timeout(timeout);
  job.expect_same(as_written(settings));

  // Once the run has a checkpoint, that supplies the model's shape, and init_from may be gone.
  const CheckpointSearch checkpoints = newest_whole_checkpoint(job, output, Needed::everything);
  if (!checkpoints.found && !checkpoints.damaged.empty()) {
    throw AgreedError(concat("output: no checkpoint in ", output, " is whole. Restore one, or ",
                             "remove ", (Path(output) / "checkpoints").string(),
                             " to start again at step 0"));
  }
  std::optional<StoredModel> base;
  if (checkpoints.found) base = stored_model(checkpoints.found, Origin::same_run);
  if (!init_from.empty()) {
    if (!base) base = open_model(job, init_from);
    job.run_on_all_ranks(
        [&] { inherit_model(settings, base->config, base->path.string(), base->origin); });
  }

  Config config;
  job.run_on_all_ranks([&] {
    config = resolve(settings);
    config.output = output;
    if (config.data.train.empty())
      reject("data.train is required: name a text file, a folder or a token file");
  });
  const SharedTokenizer tokenizer =
      choose_tokenizer(job, settings.contains("data.tokenizer"), base, config.data);
  const Datasets data(job, config.data, tokenizer);
  if (!settings.contains("model.vocab_size")) {
    config.model.vocab_size = data.implied_vocab_size().value_or(config.model.vocab_size);
  }

  warn(warnings_about_settings(settings, config));
  if (suffix.empty()) warn(warnings_about_schedule(config));

  std::optional<Sequences> validation;
  job.run_on_all_ranks([&] {
    if (base) check_same_model(config, base->config, base->path.string(), base->origin);
    data.check_training(config);
    validation = data.validation_sequences(config.model, config.train.eval_tokens);
    if (job.is_leader())
      data.warn_of_split(config.data, settings.contains("data.validation_fraction"));
  });
  DataRecord record = data.identify(job, config.data);
  for (SourceRecord& source : record.sources) {
    make_absolute(source.path);
    source.path = broadcast_text(*job.world(), source.path);  // ranks may work in other folders
  }
  if (const auto& found = checkpoints.found) {
    record.continue_from(data_of(*found), found->manifest().progress.sequences);
  }
  const std::shared_ptr<const TensorSource> weights =
      base ? base->weights(config) : std::make_shared<RandomWeights>(initial_weights(config));
  std::ranges::for_each(config.data.train, make_absolute);
  std::ranges::for_each(config.data.validation, make_absolute);
  if (!is_on_hub(config.train.init_from)) make_absolute(config.train.init_from);
  return {config,
          tokenizer,
          data.training_sequences(config, record),
          validation,
          std::move(folder),
          checkpoints,
          weights,
          record};
}

}  // namespace conclave
