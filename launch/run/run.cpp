#include "launch/run/run.h"

#include "launch/config/cuda_graph.h"
#include "launch/config/print.h"
#include "launch/job/log.h"
#include "launch/metrics/phase_times.h"
#include "launch/run/adapter_base.h"
#include "launch/run/resume_checks.h"
#include "launch/trial/kernel_choice.h"

namespace conclave {
namespace {

bool is_multiple(int64_t step, int64_t interval) { return interval > 0 && step % interval == 0; }

void log_save(const SaveReport& report) {
  const std::string writing = fixed(report.writing_seconds, 3);
  log::info(concat("saved ", report.checkpoint.filename().string(), ": paused ",
                   report.is_from_copy ? concat(fixed(report.pause_seconds, 3),
                                                " s, then wrote for ", writing, " s")
                                       : concat(writing, " s, and wrote with no copy in memory")));
  std::ranges::for_each(report.warnings, log::warn);
}

void log_chosen(const Config& config, const std::vector<std::string>& keys) {
  std::string line;
  for (const std::string& key : keys) line += concat(" ", key, "=", value_as_yaml(config, key));
  if (!line.empty()) log::info("chosen " + line);
}

void log_changes(const RunSetup& setup, bool will_step) {
  for (const Change& change : setup.changes()) {
    if (setup.start.kind == Start::branched && change.is_of_length()) {
      log::info(change.text());
    } else if (will_step) {
      log::warn(concat(change.text(), ", and holds from step ", setup.start.progress().step + 1,
                       change.remark.empty() ? "" : ". ", change.remark));
    } else {
      log::warn(change.text() + ", but no step is taken, so the run's record stays as it is");
    }
  }
}

// Timing phases makes the host wait for a GPU, so it is done for one logged step in about a
// hundred.
int64_t steps_between_timings(const TrainConfig& train) {
  return train.log_every * std::max<int64_t>(1, 100 / train.log_every);
}

// Whether a quarter of this host's memory stays free if each rank copies its shards for a save.
bool has_room_for_copy(const Job& job, const Config& config, const Hardware& hardware,
                       const Trainer& trainer) {
  if (!hardware.shape.on_gpu) return estimate_memory(config, hardware.shape).checkpoint > 0;
  size_t bytes = 0;
  for (const Shard& shard : trainer.store().shards()) {
    for (const Tensor& tensor : shard.kept()) bytes += tensor.nbytes();
  }
  return static_cast<int64_t>(bytes) * job.host().local_ranks <= open_cpu()->memory_bytes() / 4 * 3;
}

// Collective. Settles the keys that follow the hardware. A run that this job cannot take is refused
// before its folder is made.
Hardware connect_run(Job& job, RunSetup& setup, const std::string& trace_file) {
  Config& config = setup.config;
  job.run_on_all_ranks([&] {
    check_graph_job(config, {.ranks = job.world()->size(),
                             .is_traced = !trace_file.empty(),
                             .has_ragged_data = setup.training.is_ragged()});
  });
  job.expect_same({{"--trace", trace_file}});
  if (setup.start.progress().step >= config.train.steps)
    refuse_unread_data(config, setup.changes());
  Hardware hardware = job.connect(setup.as_filled());
  hardware.settle(config);
  check_fits(config, job, hardware);

  job.run_on_all_ranks([&] {
    if (job.is_leader() && !setup.folder) setup.folder = std::make_unique<RunFolder>(config.output);
  });
  check_shared(job, config.output);
  return hardware;
}

// Collective. A run keeps the GPU kernels of the run that its checkpoint is in.
Trainer build_trainer(const Job& job, const RunSetup& setup, Hardware& hardware) {
  const Config& config = setup.config;
  warn_if_too_large(setup.as_filled(), hardware);
  ChoiceRequest request;
  if (hardware.shape.on_gpu && setup.start.checkpoint) {
    request.earlier = read_kernel_choices(job, setup.start.kind == Start::branched
                                                   ? setup.start.checkpoint->folder() / "../.."
                                                   : Path(config.output));
  }
  choose_gpu_kernels(job, setup.as_filled(), hardware, request);
  return {config, hardware.runtime(config), setup.training};
}

// If the reference kernels only stand in for tuned ones, the settings are not at fault.
bool waits_by_settings(const ShardedModel& model) {
  const bool has_chosen_kernels =
      model.config().train.kernels == KernelChoice::reference || model.is_tuned();
  return has_chosen_kernels && model.host_wait() == HostWait::for_settings;
}

}  // namespace

// connect_run picks the devices and makes the folder, build_trainer allocates the model, and
// load_start fills it.
Run::Run(Job& job, RunSetup setup, const StopRequest& stop, const std::string& trace_file)
    : job_(job),
      stop_(stop),
      setup_(std::move(setup)),
      config_(setup_.config),
      rollout_maker_(config_.is_on_policy() ? std::optional(RolloutMaker(job, setup_))
                                            : std::nullopt),
      hardware_(connect_run(job, setup_, trace_file)),
      trace_(job, device(), trace_file),
      guides_(job, setup_),
      trainer_(build_trainer(job, setup_, hardware_)),
      checkpoints_(config_.output, config_.checkpoint, setup_.manifest(), job.world(), log_save) {
  if (config_.train.cuda_graph) check_graph_kernels(waits_by_settings(trainer_.model()));
  log_summary(config_, job, hardware_, trainer_.model(), setup_.training,
              setup_.validation.tokens());
  log_chosen(config_, setup_.chosen_keys);
  warn_of_long_validation(config_, setup_.validation);

  load_start();
  saved_step_ = setup_.start.kind == Start::branched ? -1 : last_step();
  recall_best();
  const bool has_reference = !is_stopping_;
  is_stopping_ = is_stopping_ || stop.has_passed(last_step());
  prepare_checkpoints();
  job.run_on_all_ranks([&] {
    if (job.is_leader()) open_record();
  });
  StopRequest::catch_interrupts();
  if (has_reference && setup_.start.kind == Start::resumed) catch_up_on_validation();
  if (has_reference && setup_.start.kind == Start::from_model) validate_at_start();
  since_save_ = {};
  reporter_.emplace(config_, hardware_, trainer_.progress());
}

void Run::load_start() {
  const Start& start = setup_.start;
  trainer_.follow(guides_.load(trainer_.model().runtime(), hardware_.shape, job_.host().numbers));
  const bool is_at_start = guides_.fill_table(trainer_, config_.train.steps, [&] {
    is_stopping_ = stop_.is_urgent(start.progress().step, /*saves=*/false);
    return !is_stopping_;
  });
  if (!start.checkpoint) {
    if (!is_at_start) trainer_.start_from(*start.weights(config_));
    return;
  }
  log::info((start.kind == Start::branched ? "branching from " : "resuming from ") +
            start.checkpoint->folder().string());
  trainer_.resume_from(*start.checkpoint);
  // A checkpoint holds only what is trained, so LoRA's base comes from the start's model.
  trainer_.load_frozen(*start.weights(config_));
}

void Run::recall_best() {
  if (setup_.start.kind != Start::resumed) return;
  Json lines;
  if (setup_.folder) lines = setup_.folder->validations_up_to(last_step(), setup_.changes());
  for (const Json& line : Json::parse(broadcast_text(*job_.world(), to_line(lines)))) {
    best_.note(line);
    if (line["is_saved"]) best_saved_.note(line);
  }
  if (is_complete() && last_step() < config_.train.steps) log_early_stop();
}

// The step that RUN/best names may be gone, or about to be taken again.
void Run::mend_best_link() const {
  const Path named = best_checkpoint(config_.output);
  if (config_.checkpoint.keep_best && best_saved_.step > 0) {
    const Path best = checkpoint_folder(config_.output, best_saved_.step);
    if (best.filename() != named.filename()) link_best(config_.output, best);
  } else if (!named.empty() && (!std::filesystem::exists(named) || step_of(named) > last_step())) {
    std::filesystem::remove(Path(config_.output) / "best");
  }
}

void Run::log_early_stop() const {
  log::info(concat("stopping early: ", best_.measure, " has been no better than at step ",
                   best_.step, " for ", plural(best_.since, "validation"), " (train.patience)"));
}

bool Run::is_complete() const {
  const TrainConfig& train = config_.train;
  return last_step() >= train.steps || (train.patience > 0 && best_.since >= train.patience);
}

void Run::validate_at_start() {
  if (setup_.validation.is_empty()) return;
  const std::optional<ValidationResult> result = validate_model();
  if (!result) return;
  at_start_ = {{"step", 0}};
  at_start_.update(result->fields);
  if (setup_.validation.shown)
    at_start_["samples"] = show_answers(trainer_.model(), setup_.validation);
  log_start(at_start_);
}

void Run::prepare_checkpoints() {
  if (is_over() || config_.checkpoint.keep == 0) return;
  const bool uses_copy = config_.checkpoint.every > 0 &&
                         has_room_for_copy(job_, setup_.as_filled(), hardware_, trainer_);
  checkpoints_.prepare(trainer_, !on_any_rank(*job_.world(), !uses_copy));
}

// Begins a new run's record. A resumed run's changes only once a step has run.
void Run::open_record() {
  RunFolder& folder = *setup_.folder;
  log_changes(setup_, /*will_step=*/!is_over());
  folder.tidy();
  mend_best_link();
  if (setup_.start.kind != Start::resumed) {
    folder.begin(config_, 0, {}, {});
  } else if (is_over() && !folder.has_record()) {
    folder.begin(config_of(*setup_.start.checkpoint), last_step(), {}, {});
  }
  if (config_.lora.is_on() || config_.keeps_reference_model())
    protect_base(setup_.base, config_.output);
  if (!is_over() && hardware_.shape.on_gpu)
    write_kernel_choices(config_.output, hardware_.gpu.uses_cutlass);
}

// Repeats the validation that a signal cut short before the checkpoint was saved, if there was one.
void Run::catch_up_on_validation() {
  if (setup_.validation.is_empty()) return;
  RunFolder* folder = setup_.folder.get();
  Json awaiting;
  if (folder && setup_.changes().empty()) awaiting = folder->line_awaiting_validation(last_step());
  if (!on_any_rank(*job_.world(), !awaiting.is_null())) return;
  const std::optional<ValidationResult> result = validate_model();
  line_ = folder ? awaiting : Json{{"step", last_step()}};
  if (!result) {
    is_stopping_ = true;
    return;
  }
  take_validation(result->fields);
  if (!folder) return;
  folder->write_routing(result->routing);
  folder->complete_validation(line_, result->fields);
  if (is_best_) link_best(config_.output, checkpoint_folder(config_.output, last_step()));
}

bool Run::step() {
  const TrainConfig& train = config_.train;
  const Start& start = setup_.start;
  const int64_t number = last_step() + 1;
  const bool is_first = number == start.progress().step + 1;
  const bool is_timed =
      (number == train.steps || is_multiple(number, steps_between_timings(train))) &&
      !train.cuda_graph && !trace_.is_recording();
  job_.note_step(number);
  const std::optional<Rollouts> rollouts = roll_out();
  if (rollout_maker_ && !rollouts) {
    is_stopping_ = is_asked_to_stop();
    save_last_step();
    return false;
  }
  const Json phases = take_step(is_timed, rollouts ? &*rollouts : nullptr);
  is_best_ = false;
  // Only now does a resumed run rewrite its record, so a resume that cannot step changes nothing.
  if (is_first && start.kind == Start::resumed && setup_.folder)
    setup_.folder->begin(config_, start.progress().step, start.damaged, setup_.changes());

  is_stopping_ = is_asked_to_stop();
  is_checkpoint_due_ = is_checkpoint_due();
  is_logged_ = (is_first && start.kind != Start::resumed) || is_over() || should_validate() ||
               is_multiple(number, train.log_every);
  // Looking at every step would keep the host from running ahead of a GPU.
  const bool looks = is_logged_ || is_checkpoint_due_ || device().location().is_cpu();
  skips_in_a_row_ = looks ? trainer_.skips().in_a_row : 0;
  checkpoints_.keep_all(skips_in_a_row_ > 0);
  if (skips_in_a_row_ > 0) is_logged_ = true;
  if (!is_logged_) return true;
  line_ = reporter_->measure(trainer_);
  if (rollout_maker_) line_.update(rollout_maker_->fields());
  if (is_timed) line_["phase_seconds"] = phases;
  if (!at_start_.is_null()) line_["at_start"] = std::exchange(at_start_, {});
  return true;
}

std::optional<Rollouts> Run::roll_out() try {
  return rollout_maker_ ? rollout_maker_->make(trainer_, &stop_) : std::nullopt;
} catch (const AgreedError& error) {
  save_and_rethrow(error);
}

void Run::save_last_step() {
  if (saved_step_ != last_step() && config_.checkpoint.keep > 0 && skips_in_a_row_ == 0) save();
}

void Run::save_and_rethrow(const AgreedError& error) {
  save_last_step();
  finish();
  throw error;
}

// Returns the seconds of each phase, if it is timed.
Json Run::take_step(bool is_timed, const Rollouts* rollouts) {
  std::optional<Timeline> timeline;
  if (is_timed) timeline.emplace([this] { device().synchronize(); });
  trainer_.step(rollouts);
  return is_timed ? describe_phases(mean_phase_seconds(job_, *timeline, 1)) : Json();
}

// Collective.
bool Run::is_asked_to_stop() const {
  const CheckpointConfig& checkpoint = config_.checkpoint;
  const bool saves = checkpoint.keep > 0 || checkpoint.is_milestone(last_step());
  return stop_.is_due(last_step(), saves);
}

// Collective. The run's end is left out. With checkpoint.keep: 0, only milestones are due.
bool Run::is_checkpoint_due() const {
  const CheckpointConfig& checkpoint = config_.checkpoint;
  if (checkpoint.is_milestone(last_step())) return true;
  if (checkpoint.keep == 0) return false;
  if (is_multiple(last_step(), checkpoint.every)) return true;
  return checkpoint.every_minutes > 0 &&
         on_any_rank(*job_.world(), since_save_.seconds() >= 60 * checkpoint.every_minutes);
}

bool Run::should_validate() const {
  return !setup_.validation.is_empty() && is_validated(config_.train, last_step());
}

bool Run::should_save() const {
  return is_best_ || (is_checkpoint_due_ && skips_in_a_row_ == 0) ||
         (is_over() && config_.checkpoint.keep > 0);
}

void Run::take_validation(const Json& fields) {
  line_.update(fields);
  best_.note(line_);
  is_best_ = config_.checkpoint.keep_best && best_saved_.note(line_);
  if (!is_complete()) return;
  if (setup_.validation.shown) line_["samples"] = show_answers(trainer_.model(), setup_.validation);
  if (last_step() >= config_.train.steps) return;
  line_["stopped_early"] = true;
  log_early_stop();
}

void Run::validate() try {
  if (const std::optional<ValidationResult> result = validate_model()) {
    take_validation(result->fields);
    routing_ = result->routing;
  } else {
    line_["validation_interrupted"] = true;
    is_stopping_ = is_stopping_ || is_asked_to_stop();
  }
} catch (const AgreedError& error) {
  line_["validation_interrupted"] = true;
  log();
  save_and_rethrow(error);
}

std::optional<ValidationResult> Run::validate_model() {
  trainer_.gather_weights();
  return conclave::validate(trainer_.model(), trainer_.guides(), setup_.validation, last_step(),
                            stop_);
}

void Run::log() {
  if (setup_.folder) {
    setup_.folder->append_metrics(line_);
    setup_.folder->write_routing(std::exchange(routing_, {}));
  }
  reporter_->announce(line_);
}

void Run::end_step() {
  if (skips_in_a_row_ >= config_.train.stop_after_skips) {
    checkpoints_.finish();
    trace_.finish();
    throw AgreedFailure(
        concat("stopping at step ", last_step(), ": the loss or gradient was not finite for ",
               plural(skips_in_a_row_, "step"),
               " in a row (train.stop_after_skips). No checkpoint has been removed since. Lower ",
               "optimizer.lr, or remove the newest checkpoint to go on from an earlier one"));
  }
  if (is_multiple(last_step(), config_.parallel.rebalance_every) && trainer_.rebalance())
    log::info("moved experts between ranks, to even out their load");
  checkpoints_.poll();
  if (!should_save()) trace_.after_step();
}

void Run::save() {
  if (setup_.folder) setup_.folder->sync_metrics();
  checkpoints_.save(trainer_, is_best_);
  saved_step_ = last_step();
  since_save_ = {};
  trace_.after_step();  // a step's save belongs in its trace
}

void Run::finish() {
  checkpoints_.finish();
  if (setup_.folder) setup_.folder->restore_if_deleted();
  trace_.finish();
}

}  // namespace conclave
