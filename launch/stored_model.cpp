#include "launch/stored_model.h"

#include "launch/config/print.h"
#include "launch/config/resolve.h"
#include "launch/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

// Opens a checkpoint and checks this rank's share of its files.
std::shared_ptr<const Checkpoint> open_checked(const Job& job, const Path& folder, Needed needed) {
  auto checkpoint = std::make_shared<const Checkpoint>(folder);
  const Config config = config_of(*checkpoint);
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const ParameterInfo& info : list_parameters(config.model, config.moe)) {
    shapes[info.name] = info.shape;
  }
  if (shapes != checkpoint->manifest().shapes) {
    reject(folder.string(), ": the manifest's parameters do not match its configuration");
  }
  // A rank's two files are neighbours in the list, and differ in size.
  const std::vector<CheckpointFile>& files = checkpoint->manifest().files;
  for (int64_t i = 0; i < std::ssize(files); ++i) {
    if (i / 2 % job.world()->size() != job.world()->rank()) continue;
    if (needed == Needed::everything || !files[i].is_optimizer_state) checkpoint->verify(files[i]);
  }
  return checkpoint;
}

}  // namespace

Config config_of(const Checkpoint& checkpoint) {
  const std::string source = (checkpoint.folder() / "manifest.json").string();
  return resolve(parse_settings(checkpoint.manifest().config_json, source));
}

CheckpointSearch newest_whole_checkpoint(const Job& job, const Path& run, Needed needed) {
  // Everyone follows the leader's list, even if a shared file system shows them another.
  std::string names;
  if (job.is_leader()) {
    for (const Path& folder : list_checkpoints(run)) names += folder.filename().string() + "\n";
  }
  std::istringstream list(gather_texts(*job.world(), names)[0]);
  CheckpointSearch search;
  for (std::string name; list >> name;) {
    const Path folder = run / "checkpoints" / name;
    std::string fault;
    job.together([&] {
      if (!fs::exists(folder)) {
        reject("cannot see ", folder.string(), ": all hosts must share the run folder");
      }
      try {
        search.found = open_checked(job, folder, needed);
      } catch (const NewerFormat&) {
        throw;
      } catch (const InputError& error) {
        fault = error.what();
      }
    });
    fault = job.first_complaint(fault);
    if (fault.empty()) break;
    log::warn(concat("passing over checkpoint ", name, ": ", fault));
    search.found = nullptr;
    search.damaged.push_back(folder);
  }
  return search;
}

StoredModel open_model(const Job& job, const Path& path) {
  std::shared_ptr<const Checkpoint> checkpoint;
  job.together([&] {
    if (!fs::is_directory(path)) {
      reject(path.string(), fs::exists(path) ? ": this is a file" : ": no such folder",
             "; expected a run folder or a checkpoint");
    }
    if (fs::exists(path / "manifest.json")) checkpoint = open_checked(job, path, Needed::weights);
  });
  if (!checkpoint) checkpoint = newest_whole_checkpoint(job, path, Needed::weights).found;
  if (!checkpoint) {
    throw AgreedError(concat(path.string(), ": found no model here: neither a checkpoint's ",
                             "manifest.json nor a whole checkpoint under checkpoints/"));
  }
  return {checkpoint->folder(), config_of(*checkpoint), checkpoint->manifest().progress.step,
          checkpoint};
}

StoredModel open_model(const Job& job, const ModelOptions& options) {
  StoredModel model = open_model(job, options.path);
  model.config.parallel = {};
  job.together([&] {
    Settings settings = parse_settings(to_json(model.config), model.path.string());
    settings["parallel.device"] = {{options.device}, false, "--device"};
    if (options.precision)
      settings["train.precision"] = {{*options.precision}, false, "--precision"};
    model.config = resolve(settings);
  });
  return model;
}

}  // namespace conclave
