#include "launch/run/stored_model.h"

#include "core/model/new_rows.h"
#include "core/model/upcycling.h"
#include "core/tokenizer/files/hf_metadata.h"
#include "launch/config/print.h"
#include "launch/job/log.h"
#include "launch/run/adapter_base.h"
#include "launch/run/kept_models.h"
#include "launch/run/published_model.h"

namespace conclave {

namespace fs = std::filesystem;

WeightsFor with_growth(const Config& base, const WeightsFor& own) {
  return [base, own](const Config& wanted) {
    Config known = wanted;
    known.model.vocab_size = base.model.vocab_size;
    return with_new_rows(upcycles(wanted, base) ? upcycle(own(base), known) : own(known),
                         base.model);
  };
}

int64_t StoredModel::longest_context() const {
  const int64_t own = config.model.context_length;
  if (config.model.positions == Positions::learned) return own;
  return std::clamp<int64_t>(HfMetadata::of(*tokenizer).context_length(), own, 1 << 20);
}

bool read_by_older_rules(const Checkpoint& checkpoint) {
  return !parse_settings(checkpoint.manifest().config_json, "").contains("data.truncate");
}

std::shared_ptr<const Checkpoint> open_checked(const Communicator& group, const Path& folder,
                                               Needed needed) {
  auto checkpoint = std::make_shared<const Checkpoint>(folder);
  const Config config = config_of(*checkpoint);
  const auto& placement = checkpoint->manifest().placement;
  const auto places_all = [&](const auto& owners) {
    return std::ssize(owners) == config.moe.num_experts;
  };
  if (stored_shapes(config) != checkpoint->manifest().shapes ||
      std::ssize(placement) != config.model.num_layers ||
      !std::ranges::all_of(placement, places_all)) {
    reject(folder.string(), ": the manifest's parameters do not match its configuration");
  }
  // A rank's two files are neighbours in the list, and differ in size.
  const std::vector<CheckpointFile>& files = checkpoint->manifest().files;
  for (int64_t i = 0; i < std::ssize(files); ++i) {
    if (i / 2 % group.size() != group.rank()) continue;
    if (needed == Needed::everything || !files[i].is_optimizer_state) checkpoint->verify(files[i]);
  }
  return checkpoint;
}

StoredModel stored_model(const std::shared_ptr<const Checkpoint>& checkpoint, Origin origin) {
  const Config config = config_of(*checkpoint);
  return {.path = checkpoint->folder(),
          .origin = origin,
          .config = config,
          .step = checkpoint->manifest().progress.step,
          .tokenizer = checkpoint->manifest().tokenizer,
          .digest = checkpoint->manifest().digest(),
          .base = checkpoint->manifest().base,
          .weights = with_growth(config, [checkpoint](const Config&) { return checkpoint; })};
}

// The manifest's checksum is right, so a key that is refused here is no sign of damage.
Config config_of(const Checkpoint& checkpoint) try {
  const std::string source = (checkpoint.folder() / "manifest.json").string();
  Settings stored = parse_settings(checkpoint.manifest().config_json, source);
  stored.try_emplace("data.truncate", Setting{{"true"}});  // runs without this key cut long rows
  if (resolve_only(stored, "lora.rank").lora.is_on())
    stored.try_emplace("lora.base_format", Setting{{"bf16"}});  // and these widened their base
  return resolve(stored);
} catch (const InputError& error) {
  throw NewerFormat(concat(error.what(), ". Use the Conclave that wrote this checkpoint"));
}

CheckpointSearch newest_whole_checkpoint(const Job& job, const Path& run, Needed needed) {
  // Everyone follows the leader's list, even if a shared file system shows them another.
  std::string names;
  if (job.is_leader()) {
    for (const Path& folder : list_checkpoints(run)) names += folder.filename().string() + "\n";
  }
  std::istringstream list(broadcast_text(*job.world(), names));
  CheckpointSearch search;
  for (std::string name; list >> name;) {
    const Path folder = run / "checkpoints" / name;
    std::string fault;
    job.run_with_heartbeat([&] {
      with_retries([&] {
        if (fs::exists(folder)) return;
        reject("cannot see ", folder.string(), ": all hosts must share the run folder");
      });
      try {
        search.found = open_checked(*job.world(), folder, needed);
      } catch (const NewerFormat&) {
        throw;
      } catch (const InputError& error) {
        fault = error.what();
      }
    });
    fault = job.first_error(fault);
    if (fault.empty()) break;
    log::warn(concat("passing over checkpoint ", name, ": ", fault));
    search.found = nullptr;
    search.damaged.push_back(folder);
  }
  return search;
}

bool is_on_hub(const Path& path) {
  std::error_code ignored;  // opening it will say what is wrong
  return !fs::exists(path, ignored) && is_hub_model_name(path);
}

StoredModel open_model(const Job& job, const Path& path, HubFiles files, const std::string& base) {
  StoredModel model =
      base.empty() ? KeptModels::open(job, path, files) : open_without_base(job, path, files, base);
  if (!base.empty() && !model.config.lora.is_on() && !model.is_merged) {
    throw AgreedError(
        concat("--base is for a LoRA run or an adapter, which ", path.string(), " is not"));
  }
  return files == HubFiles::settings ? model : with_base(job, model, base, "--base");
}

StoredModel open_without_base(const Job& job, const Path& path, HubFiles files,
                              const AdapterBase& base) {
  if (!on_any_rank(*job.world(), !is_on_hub(path))) return open_from_hub(job, path, files, base);
  bool is_published = false;
  std::optional<StoredModel> model;
  job.run_with_heartbeat([&] {
    if (!fs::is_directory(path)) {
      reject(path.string(), fs::exists(path) ? ": this is a file" : ": no such folder",
             "; expected a run folder, a checkpoint, a Hugging Face folder or a Hub name");
    }
    if (fs::exists(path / "manifest.json")) {
      // A link such as RUN/best may move on, so what is recorded must be the checkpoint itself.
      const Path own = fs::is_symlink((path / "").parent_path()) ? fs::canonical(path) : path;
      model = stored_model(open_checked(*job.world(), own, Needed::weights), Origin::checkpoint);
    } else {
      is_published = holds_published_model(path);
    }
  });
  if (on_any_rank(*job.world(), is_published)) return open_published(job, path, files, base);
  if (model) return *model;
  const auto checkpoint = newest_whole_checkpoint(job, path, Needed::weights).found;
  if (!checkpoint) {
    throw AgreedError(concat(path.string(),
                             ": found no model here: no manifest.json, config.json or ",
                             "adapter_config.json, and no whole checkpoint under checkpoints/"));
  }
  return stored_model(checkpoint, Origin::checkpoint);
}

StoredModel open_model(const Job& job, const ModelOptions& options) {
  StoredModel model = open_model(job, options.path, HubFiles::everything, options.base);
  model.config.parallel = {};
  job.run_on_all_ranks([&] {
    Settings settings = parse_settings(to_json(model.config), model.path.string());
    settings["parallel.device"] = {{options.device}, false, "--device"};
    if (options.reproducible) {
      settings["parallel.reproducible"] = {{"true"}, false, "--reproducible"};
      settings.erase("train.kernels");
    }
    if (options.precision)
      settings["train.precision"] = {{*options.precision}, false, "--precision"};
    if (const auto& length = options.context_length) {
      const int64_t own = model.config.model.context_length;
      if (model.config.model.positions == Positions::learned && *length > own) {
        reject("--context-length is ", *length, ", but the model has learned only ", own,
               " positions");
      }
      // A table of learned positions keeps its shape.
      if (model.config.model.positions != Positions::learned)
        settings["model.context_length"] = {{std::to_string(*length)}, false, "--context-length"};
    }
    const auto published = model.config.lora.published;
    model.config = resolve(settings);
    model.config.lora.published = published;
    if (!options.quantize) return;
    const Settings asked{{"lora.base_format", {{*options.quantize}, false, "--quantize"}},
                         {"lora.rank", {{"1"}}}};
    model.config.lora.base_format = resolve(asked).lora.base_format;
  });
  return model;
}

StoredModel open_for_decoding(const Job& job, const ModelOptions& options) {
  StoredModel model = open_model(job, options);
  if (!options.context_length) model.config.model.context_length = model.longest_context();
  return model;
}

}  // namespace conclave
