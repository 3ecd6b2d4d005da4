#include <ATen/ops/scalar_tensor.h>

#include "launch/config/print.h"
#include "launch/config/resolve.h"
#include "launch/log.h"
#include "launch/reporter.h"
#include "launch/run_setup.h"
#include "parallel/checkpoint_writer.h"

namespace conclave {
namespace {

bool is_multiple(int64_t step, int64_t interval) { return interval > 0 && step % interval == 0; }

// When the user has asked the run to pause.
class Pause {
 public:
  Pause(const Job& job, const TrainOptions& options) : job_(job), step_(options.stop_at_step) {
    job.together([&] {
      if (options.time_limit) seconds_ = parse_duration(*options.time_limit, "--time-limit");
    });
  }

  [[nodiscard]] bool has_passed(int64_t step) const { return step_ && step >= *step_; }

  // Collective: clocks differ, so one rank's is enough for all.
  [[nodiscard]] bool is_due(int64_t step) const {
    if (has_passed(step)) return true;
    if (!seconds_) return false;
    const Tensor late = at::scalar_tensor(since_start_.seconds() >= *seconds_ ? 1 : 0, at::kLong);
    job_.world()->all_reduce(late)->wait();
    return late.item<int64_t>() > 0;
  }

 private:
  const Job& job_;
  std::optional<int64_t> step_;
  std::optional<double> seconds_;
  Stopwatch since_start_;
};

Manifest describe(const Config& config, const SharedTokenizer& tokenizer) {
  Manifest manifest{.config_json = to_json(config), .tokenizer = tokenizer};
  for (const ParameterInfo& info : list_parameters(config.model, config.moe)) {
    manifest.shapes[info.name] = info.shape;
  }
  return manifest;
}

void log_save(const SaveReport& report) {
  log::info(concat("saved ", report.checkpoint.filename().string(), ": paused ",
                   fixed(report.pause_seconds, 3), " s, then wrote for ",
                   fixed(report.writing_seconds, 3), " s"));
}

// Returns the last line of metrics.
Json run_steps(const Job& job, const RunSetup& setup, const Pause& pause, Trainer& trainer) {
  const Config& config = setup.config;
  RunFolder* folder = setup.folder.get();
  CheckpointWriter checkpoints(config.output, config.checkpoint.keep,
                               describe(config, setup.tokenizer), job.world(), log_save);
  Reporter reporter(config, trainer.progress().step);
  Json line = Json::object();
  bool pausing = pause.has_passed(trainer.progress().step);
  while (!pausing && trainer.progress().step < config.train.steps) {
    trainer.step();
    const int64_t step = trainer.progress().step;
    const bool last = step == config.train.steps;
    pausing = pause.is_due(step);

    const bool validating =
        setup.validation && (last || is_multiple(step, config.train.eval_every));
    if (step == 1 || last || pausing || validating || is_multiple(step, config.train.log_every)) {
      line = reporter.measure(trainer);
      if (validating) line["val_loss"] = trainer.model().evaluate(*setup.validation).loss;
      if (folder) folder->append_metrics(to_line(line));
      reporter.announce(line);
    }
    if (pausing || is_multiple(step, config.checkpoint.every) ||
        (last && config.checkpoint.every > 0)) {
      if (folder) folder->sync_metrics();
      checkpoints.save(trainer.progress(), trainer.optimizer());
    }
    checkpoints.poll();
  }
  checkpoints.finish();
  return line;
}

void print_result(const Job& job, const Config& config, int64_t step, const Json& line,
                  const Device& device, bool json) {
  const Path checkpoint = checkpoint_folder(config.output, step);
  const bool saved = std::filesystem::exists(checkpoint);
  const bool finished = step >= config.train.steps;
  if (!json) {
    job.print(concat(finished ? "finished" : "stopped", " at step ", step,
                     line.contains("loss") ? ", loss " + fixed(line["loss"], 4) : "",
                     line.contains("val_loss") ? ", val_loss " + fixed(line["val_loss"], 4) : "",
                     saved ? "; saved in " + checkpoint.string() : "", "\n"));
    return;
  }
  const ParameterCounts counts = count_parameters(config.model, config.moe);
  const std::optional<int64_t> peak = device.peak_bytes();
  job.print(to_line({{"step", step},
                     {"finished", finished},
                     {"loss", line.value("loss", Json())},
                     {"val_loss", line.value("val_loss", Json())},
                     {"parameters", counts.total},
                     {"active_parameters", counts.active},
                     {"peak_device_bytes", peak ? Json(*peak) : Json()},
                     {"output", config.output},
                     {"checkpoint", saved ? Json(checkpoint.string()) : Json()}}) +
            "\n");
}

}  // namespace

void train(Job& job, const TrainOptions& options) {
  const Pause pause(job, options);
  RunSetup setup = set_up_run(job, options.config, options.overrides);
  Config& config = setup.config;
  if (config.train.cuda_graph && job.world()->size() > 1) {
    throw AgreedError("train.cuda_graph is for a job of one rank; set it to false");
  }
  const Hardware hardware = job.connect(config);
  const bool bf16 = hardware.device->compute_type(config.train.precision) == at::kBFloat16;
  // With `auto` on unlike hosts, the leader's choice holds for all.
  const bool agreed = broadcast_text(*job.world(), bf16 ? "bf16" : "") == "bf16";
  config.train.precision = agreed ? Precision::bf16 : Precision::fp32;

  job.together([&] {
    if (job.is_leader() && !setup.folder) setup.folder = std::make_unique<RunFolder>(config.output);
  });

  Trainer trainer(config, hardware.mesh, *hardware.device, setup.training);
  log_summary(config, job, hardware, trainer.model(), setup.training, setup.validation);
  if (const auto& checkpoint = setup.checkpoints.found) {
    log::info("resuming from " + checkpoint->folder().string());
    trainer.resume_from(*checkpoint);
  } else {
    trainer.start_from(*setup.initial_weights);
  }
  job.together([&] {
    if (setup.folder)
      setup.folder->begin(config, trainer.progress().step, setup.checkpoints.damaged);
  });

  const Json line = run_steps(job, setup, pause, trainer);
  print_result(job, config, trainer.progress().step, line, *hardware.device, options.json);
}

}  // namespace conclave
