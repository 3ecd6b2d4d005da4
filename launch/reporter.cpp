#include "launch/reporter.h"

#include <numeric>

#include "launch/log.h"

namespace conclave {
namespace {

// The busiest expert's load over the mean, in the worst layer. 1 is perfect balance.
double imbalance(const std::vector<std::vector<int64_t>>& expert_tokens) {
  double worst = 1;
  for (const std::vector<int64_t>& counts : expert_tokens) {
    const auto busiest = static_cast<double>(std::ranges::max(counts) * std::ssize(counts));
    worst =
        std::max(worst, busiest / static_cast<double>(std::reduce(counts.begin(), counts.end())));
  }
  return worst;
}

// The same for the members of an expert group.
double rank_imbalance(const std::vector<Placement>& placements,
                      const std::vector<std::vector<int64_t>>& expert_tokens) {
  double worst = 1;
  for (size_t layer = 0; layer < placements.size(); ++layer) {
    worst = std::max(worst, placements[layer].imbalance(expert_tokens[layer]));
  }
  return worst;
}

}  // namespace

void log_summary(const Config& config, const Job& job, const Hardware& hardware,
                 const ShardedModel& model, const Sequences& training,
                 const std::optional<Sequences>& validation) {
  const ParameterCounts counts = count_parameters(config.model, config.moe);
  log::info(concat("model   ", with_commas(counts.total), " parameters, ",
                   with_commas(counts.active), " active; ",
                   plural(config.model.num_layers, "layer"), " of width ", config.model.emb_dim,
                   "; top ", config.moe.top_k, " of ", plural(config.moe.num_experts, "expert"),
                   "; vocabulary ", with_commas(config.model.vocab_size)));
  log::info(concat(
      "data    ", with_commas(training.per_epoch() * training.length()), " training tokens, ",
      validation ? with_commas(validation->per_epoch() * validation->length()) : "none",
      " for validation; ", plural(config.train.steps, "step"), " of ", config.train.batch_size,
      " x ", training.length()));

  const Mesh& mesh = hardware.mesh;
  const int64_t micro_batches = ceil_div(config.train.batch_size, config.train.micro_batch_size);
  log::info(concat("layout  ", plural(mesh.world->size(), "rank"), " on ",
                   plural(job.host().count, "host"), ": expert ", mesh.expert_group->size(),
                   " x data ", mesh.replicas->size(), "; micro-batches per step: ", micro_batches,
                   mesh.world->size() > 1 ? "; " + mesh.world->backend() : ""));
  if (!hardware.group_reason.empty()) {
    log::info(concat("        parallel.expert is auto: ", mesh.expert_group->size(), " is ",
                     hardware.group_reason));
  }
  log::info(concat("device  ", hardware.device->description(), "; ",
                   config.train.precision == Precision::bf16 ? "bf16" : "fp32", "; ",
                   config.train.kernels == KernelChoice::tuned ? "tuned " : "",
                   model.kernels().name, " kernels"));
  log::info("output  " + config.output);
  if (!hardware.link_remark.empty()) log::warn(hardware.link_remark);
  if (micro_batches < mesh.world->size()) {
    log::warn(concat("there are fewer micro-batches than ranks, so some ranks only serve experts; ",
                     "lower train.micro_batch_size or raise train.batch_size to use them all"));
  } else if (micro_batches == mesh.world->size() && config.parallel.overlap &&
             mesh.member_hosts.front() != mesh.member_hosts.back()) {
    log::warn(concat("each rank has one micro-batch, and so nothing to compute while its tokens ",
                     "cross between hosts; halve train.micro_batch_size to overlap the two"));
  }
}

Reporter::Reporter(const Config& config, int64_t completed_steps)
    : total_steps_(config.train.steps),
      tokens_per_step_(config.train.batch_size * config.model.context_length),
      reported_step_(completed_steps) {}

Json Reporter::measure(const Trainer& trainer) {
  const StepMetrics metrics = trainer.metrics();
  const int64_t step = trainer.progress().step;
  const double seconds =
      since_report_.seconds() / static_cast<double>(step - std::exchange(reported_step_, step));
  Json line = {
      {"step", step},
      {"loss", metrics.loss},
      {"balance_loss", metrics.balance_loss},
      {"z_loss", metrics.z_loss},
      {"grad_norm", metrics.grad_norm},
      {"lr", metrics.lr},
      {"tokens_per_second", static_cast<double>(tokens_per_step_) / seconds},
      {"step_seconds", seconds},
      {"imbalance", imbalance(metrics.expert_tokens)},
      {"rank_imbalance", rank_imbalance(trainer.model().placements(), metrics.expert_tokens)},
      {"expert_tokens", metrics.expert_tokens}};
  if (const int64_t skips = trainer.skips().total; skips > reported_skips_) {
    line["skipped_updates"] = skips - std::exchange(reported_skips_, skips);
  }
  return line;
}

void Reporter::announce(const Json& line) {
  const int64_t step = line["step"];
  const double left = line["step_seconds"].get<double>() * static_cast<double>(total_steps_ - step);
  log::info(concat("step ", step, "/", total_steps_, "  loss ", fixed(line["loss"], 4), "  ",
                   with_commas(std::llround(line["tokens_per_second"].get<double>())),
                   " tokens/s  imbalance ", fixed(line["imbalance"], 2), "  ", as_duration(left),
                   " left",
                   line.contains("val_loss") ? "  val_loss " + fixed(line["val_loss"], 4) : ""));
  if (line.contains("skipped_updates")) {
    log::warn(concat("skipped ", plural(line["skipped_updates"], "update"),
                     " for a loss or gradient that was not finite; optimizer.lr may be too high"));
  }
  since_report_ = {};
}

}  // namespace conclave
