#include "launch/commands/commands.h"
#include "launch/run/run.h"

namespace conclave {
namespace {

// Collective.
int64_t most_on_any_rank(const Job& job, int64_t own) {
  for (const std::string& other : gather_texts(*job.world(), concat(own)))
    own = std::max<int64_t>(own, std::stoll(other));
  return own;
}

// Collective.
void print_result(const Job& job, const Run& run, bool json) {
  const Config& config = run.config();
  const Trainer& trainer = run.trainer();
  const Json& line = run.last_line();
  const int64_t peak_bytes = most_on_any_rank(job, run.device().peak_bytes());
  const int64_t state_bytes = most_on_any_rank(job, trainer.store().bytes());
  const int64_t step = run.last_step();
  const Path checkpoint = checkpoint_folder(config.output, step);
  const bool saved = std::filesystem::exists(checkpoint);
  const bool finished = run.is_complete() && !line.contains("validation_interrupted");
  const BestStep& best = run.best();
  const bool has_best = config.checkpoint.keep_best && best.step > 0;
  const std::string link = (Path(config.output) / "best").string();
  if (!json) {
    job.print(concat(finished ? "finished" : "stopped", " at step ", step,
                     line.contains("loss") ? ", loss " + fixed(line["loss"], 4) : "",
                     line.contains("val_loss") ? ", val_loss " + fixed(line["val_loss"], 4) : "",
                     line.contains("val_score") ? ", val_score " + fixed(line["val_score"], 4) : "",
                     saved ? "; saved in " + checkpoint.string() : "", "\n"));
    if (has_best)
      job.print(concat("the best is step ", best.step, ", with ", best.measure, " ",
                       fixed(best.best, 4), ": ", link, "\n"));
    return;
  }
  const ParameterCounts counts = trainer.model().spec().counts();
  job.print(to_line({{"step", step},
                     {"finished", finished},
                     {"loss", line.value("loss", Json())},
                     {"val_loss", line.value("val_loss", Json())},
                     {"val_score", line.value("val_score", Json())},
                     {"best_step", best.step > 0 ? Json(best.step) : Json()},
                     {"best", has_best ? Json(link) : Json()},
                     {"parameters", counts.total},
                     {"active_parameters", counts.active},
                     {"trained_parameters", counts.trained},
                     {"peak_device_bytes", peak_bytes},
                     {"state_bytes", state_bytes},
                     {"output", config.output},
                     {"checkpoint", saved ? Json(checkpoint.string()) : Json()}}) +
            "\n");
}

}  // namespace

void train(Job& job, const TrainOptions& options) {
  const StopRequest stop(job, options.stop);
  Run run(job, set_up_run(job, options.config, options.overrides), stop, options.trace);
  while (!run.is_over() && run.step()) {
    if (run.should_validate()) run.validate();
    if (run.should_log()) run.log();
    run.end_step();
    if (run.should_save()) run.save();
  }
  run.finish();
  print_result(job, run, options.json);
}

}  // namespace conclave
