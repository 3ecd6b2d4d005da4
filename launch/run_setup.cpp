#include "launch/run_setup.h"

#include "launch/config/resolve.h"

namespace conclave {
namespace {

// A run's record must still find its inputs when it is used from another folder.
void make_absolute(std::string& path) {
  if (!path.empty()) path = std::filesystem::absolute(path).string();
}

// Resolves one key alone, for keys that are needed before the others can be.
Config resolve_only(const Settings& settings, const std::string& key) {
  return resolve(settings.contains(key) ? Settings{{key, settings.at(key)}} : Settings{});
}

}  // namespace

RunSetup set_up_run(const Job& job, const Path& config_file,
                    const std::vector<std::string>& overrides) {
  Settings settings;
  std::string output;
  std::string init_from;
  job.together([&] {
    settings = read_settings(config_file);
    for (const std::string& assignment : overrides) apply_override(settings, assignment);
    settings.try_emplace("output", Setting{{"runs/" + config_file.stem().string()}});
    output = resolve_only(settings, "output").output;
    init_from = resolve_only(settings, "train.init_from").train.init_from;
  });

  // Once the run has a checkpoint, that supplies the model's shape, and init_from may be gone.
  std::optional<StoredModel> base;
  if (!init_from.empty()) {
    const bool started =
        !job.first_complaint(list_checkpoints(output).empty() ? "" : "yes").empty();
    base = open_model(job, started ? output : init_from);
    inherit_model(settings, base->config, base->path.string());
  }

  std::optional<RunSetup> setup;
  job.together([&] {
    Config config = resolve(settings);
    const Datasets data(config.data);
    if (!settings.contains("model.vocab_size")) {
      config.model.vocab_size = data.implied_vocab_size().value_or(config.model.vocab_size);
    }
    if (base)
      check_same_model(config, base->config, base->path.string(), Continuation::fresh_start);
    setup = {config, data.training_sequences(config), data.validation_sequences(config)};
    setup->initial_weights = base ? base->weights
                                  : std::make_shared<RandomWeights>(
                                        list_parameters(config.model, config.moe), config.seed);
    std::ranges::for_each(setup->config.data.train, make_absolute);
    std::ranges::for_each(setup->config.data.validation, make_absolute);
    make_absolute(setup->config.train.init_from);
  });
  return std::move(setup).value();
}

}  // namespace conclave
