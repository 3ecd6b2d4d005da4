#include "launch/run/start.h"

#include "core/model/lora/adapter_spec.h"
#include "launch/run/adapter_base.h"
#include "launch/run/resume_checks.h"

namespace conclave {
namespace {

// These are needed before the other keys can be resolved, since the start fills those in.
struct StartKeys {
  // Collective.
  StartKeys(const Job& job, const Settings& settings) {
    job.run_on_all_ranks([&] {
      init_from = resolve_only(settings, "train.init_from").train.init_from;
      branch_from = resolve_only(settings, "train.branch_from").train.branch_from;
    });
  }

  std::string init_from;
  std::string branch_from;
};

// Collective. `path` is one checkpoint, or a run folder, which stands for its newest.
std::shared_ptr<const Checkpoint> open_branch_point(const Job& job, const Path& path) {
  std::shared_ptr<const Checkpoint> found;
  job.run_with_heartbeat([&] {
    if (std::filesystem::exists(path / "manifest.json"))
      found = open_checked(*job.world(), path, Needed::everything);
  });
  if (!on_any_rank(*job.world(), !found)) return found;
  found = newest_whole_checkpoint(job, path, Needed::everything).found;
  if (found) return found;
  throw AgreedError(
      concat("train.branch_from: ", path.string(), " is neither a checkpoint nor a run ",
             "folder with a whole one. To start from weights alone, use train.init_from"));
}

void check_branch_length(const Config& config, int64_t step) {
  if (step < config.train.steps) return;
  throw AgreedError(concat("train.steps is ", config.train.steps,
                           ", but train.branch_from is at step ", step,
                           " already. A branch counts its steps from the start of the first run"));
}

// The milestones that a run has saved stay milestones, whatever the keys are when it resumes.
void keep_milestones(const Checkpoint& resumed, Config& config) {
  const CheckpointConfig before = config_of(resumed).checkpoint;
  CheckpointConfig& now = config.checkpoint;
  if (before.keep_every == 0 && before.keep_at.empty()) return;
  for (const Path& checkpoint : list_checkpoints(config.output)) {
    const int64_t step = step_of(checkpoint);
    if (step <= resumed.manifest().progress.step && before.is_milestone(step) &&
        !now.is_milestone(step))
      now.keep_at.insert(std::ranges::lower_bound(now.keep_at, step), step);
  }
}

}  // namespace

Start choose_start(const Job& job, const Settings& settings, const std::string& output) {
  const auto [init_from, branch_from] = StartKeys(job, settings);
  const auto [own, damaged] = newest_whole_checkpoint(job, output, Needed::everything);
  if (own) return {Start::resumed, model_of_checkpoint(job, own, init_from), own, damaged};
  if (!damaged.empty()) {
    throw AgreedError(concat("output: no checkpoint in ", output, " is whole. Restore one, or ",
                             "remove ", (Path(output) / "checkpoints").string(),
                             " to start again at step 0"));
  }
  if (!branch_from.empty()) {
    const std::shared_ptr<const Checkpoint> point = open_branch_point(job, branch_from);
    return {Start::branched, model_of_checkpoint(job, point, init_from), point};
  }
  if (!init_from.empty())
    return {Start::from_model, with_adapters_merged(open_model(job, init_from))};
  return {Start::fresh};
}

std::optional<StoredModel> planned_model(const Job& job, const Settings& settings) {
  const auto [init_from, branch_from] = StartKeys(job, settings);
  if (!branch_from.empty())
    return stored_model(open_branch_point(job, branch_from), Origin::same_run);
  if (!init_from.empty())
    return with_adapters_merged(open_model(job, init_from, HubFiles::settings));
  return {};
}

std::shared_ptr<const TensorSource> Start::weights(const Config& config) const {
  if (kind == fresh) return std::make_shared<RandomWeights>(initial_weights(config));
  const std::shared_ptr<const TensorSource> stored = model->weights(config);
  return config.lora.is_on() ? with_new_adapters(stored, config) : stored;
}

BaseRecord Start::base(const Job& job) const {
  if (kind == fresh) return {};
  return kind == from_model ? record_of(job, *model) : model->base;
}

void Start::carry_over(const Job& job, Config& config) const {
  TrainConfig& train = config.train;
  if (checkpoint) {
    if (train.init_from.empty()) train.init_from = model->config.train.init_from;
    make_absolute(train.branch_from);
    train.branch_from = broadcast_text(*job.world(), train.branch_from);
  }
  if (!is_on_hub(train.init_from)) make_absolute(train.init_from);
  if (kind == branched) check_branch_length(config, progress().step);
  if (kind == resumed) {
    const std::string& own = model->config.train.branch_from;
    if (!train.branch_from.empty()) refuse_other_branch(job, config.output, train.branch_from, own);
    train.branch_from = own;
    if (job.is_leader()) keep_milestones(*checkpoint, config);
  }
}

}  // namespace conclave
