#include "launch/metrics/reporter.h"

#include <sys/sysinfo.h>

#include <numeric>

#include "core/model/base_format.h"
#include "launch/job/log.h"
#include "launch/plan/machine.h"

namespace conclave {
namespace {

// By layer: the busiest expert's load over the mean. 1 is perfect balance.
std::vector<double> imbalances(const std::vector<std::vector<int64_t>>& expert_tokens) {
  std::vector<double> layers;
  layers.reserve(expert_tokens.size());
  for (const std::vector<int64_t>& counts : expert_tokens) {
    const auto busiest = static_cast<double>(std::ranges::max(counts) * std::ssize(counts));
    layers.push_back(busiest / static_cast<double>(std::reduce(counts.begin(), counts.end())));
  }
  return layers;
}

// Half of the experts have under a tenth of an even share, and there are tokens enough to tell.
bool has_collapsed(const std::vector<int64_t>& counts) {
  const int64_t even = std::reduce(counts.begin(), counts.end()) / std::ssize(counts);
  const auto starved =
      std::ranges::count_if(counts, [&](int64_t count) { return 10 * count < even; });
  return even >= 10 && 2 * starved >= std::ssize(counts);
}

std::string describe_stages(const std::vector<ModelPart>& stages) {
  std::string text = "layers by stage:";
  for (const ModelPart& part : stages) {
    text += concat(" ", part.end_layer - part.first_layer, part.has_head ? " and the head" : ",");
  }
  if (const double lent = stages[0].lent_head; lent > 0)
    text += concat(", of which the first stage does ", fixed(100 * lent, 0), "%");
  return text;
}

void log_evaluations(const Json& line) {
  const Json sets = line.value("validation", Json::object());
  for (const auto& [name, set] : sets.items()) {
    const Json bits = set.value("bits_per_byte", Json());
    log::info(concat("  ", name, ": val_loss ", fixed(set["loss"], 4),
                     bits.is_null() ? "" : concat(", ", fixed(bits, 4), " bits per byte")));
  }
  const Json tasks = line.value("choices", Json::object());
  for (const auto& [name, task] : tasks.items())
    log::info(concat("  ", name, ": acc ", fixed(task["acc"], 4), ", acc_norm ",
                     fixed(task["acc_norm"], 4)));
  const Json answers = line.value("answers", Json::object());
  for (const auto& [name, set] : answers.items()) {
    const Json& error = set["standard_error"];
    log::info(concat("  ", name, ": score ", fixed(set["score"], 4),
                     error.is_null() ? "" : " ± " + fixed(error, 4)));
  }
}

// Those of these fields that the line has.
std::string named_values(const Json& line, std::initializer_list<const char*> keys) {
  std::string text;
  for (const char* key : keys) {
    if (line.contains(key)) text += concat("  ", key, " ", fixed(line[key], 4));
  }
  return text;
}

}  // namespace

void log_summary(const Config& config, const Job& job, const Hardware& hardware,
                 const ShardedModel& model, const Sequences& training, int64_t validation_tokens) {
  const ParameterCounts counts = model.spec().counts();
  log::info(concat("model   ", with_commas(counts.total), " parameters, ",
                   with_commas(counts.active), " active; ",
                   plural(config.model.num_layers, "layer"), " of width ", config.model.emb_dim,
                   "; top ", config.moe.top_k, " of ", plural(config.moe.num_experts, "expert"),
                   "; vocabulary ", with_commas(config.model.vocab_size)));
  if (config.lora.is_on()) {
    log::info(concat("lora    ", with_commas(counts.adapters), " trained parameters, of rank ",
                     config.lora.rank));
  }
  for (const char* title = "base    ";
       const std::string& line : describe_formats(config.lora, model.spec().parameters))
    log::info(std::exchange(title, "        ") + line);
  if (config.is_on_policy()) {
    log::info(concat("data    ", plural(config.train.steps, "step"), " of ",
                     plural(config.step_sequences(), "completion"), ", of up to ",
                     plural(config.completion_limit(), "token")));
  } else {
    log::info(concat("data    ", with_commas(training.epoch_tokens().inputs), " training tokens, ",
                     validation_tokens > 0 ? with_commas(validation_tokens) : "none",
                     " for validation; ", plural(config.train.steps, "step"), " of ",
                     config.step_sequences(), " x ",
                     config.sequence_length() / config.model.context_length * training.length()));
  }
  if (!config.distill.teacher.empty()) log::info("teacher " + config.distill.teacher);

  const Mesh& mesh = hardware.mesh;
  const int64_t micro_batches = ceil_div(config.step_sequences(), config.train.micro_batch_size);
  log::info(concat(
      "layout  ", plural(mesh.world->size(), "rank"), " on ", plural(job.host().count, "host"),
      ": expert ", mesh.expert_group->size(), " x data ", mesh.expert_replicas->size(),
      mesh.pipeline->size() > 1 ? concat(" x pipeline ", mesh.pipeline->size()) : "",
      mesh.context_group->size() > 1
          ? concat(", with ", mesh.context_group->size(), " ranks to a sequence")
          : "",
      config.parallel.shard_weights ? ", with sharded weights" : "",
      "; micro-batches per step: ", config.is_on_policy() ? "up to " : "", micro_batches,
      mesh.world->backend() != "none" ? "; " + mesh.world->backend() : ""));
  for (const std::string& reason : hardware.layout.reasons) log::info("        " + reason);
  if (model.stages().size() > 1) log::info("        " + describe_stages(model.stages()));
  if (const int64_t slots = hardware.shape.spare_experts; slots > 0)
    log::info(concat("        ", plural(slots, "spare slot"), " on each rank, for busy experts"));
  log::info(concat("device  ", hardware.device->description(), "; ",
                   config.train.precision == Precision::bf16 ? "bf16" : "fp32", "; ",
                   model.kernels_description()));
  log::info("output  " + config.output);
  if (!hardware.link_remark.empty()) log::warn(hardware.link_remark);
  const int64_t block = model.runtime().kernels.token_block;
  if (block > 0 && ceil_div(model.micro_batch_tokens(), block) < mesh.context_group->size()) {
    log::warn(concat("reproducible mode shares a micro-batch in blocks of ", plural(block, "token"),
                     ", so some ranks get none; lower parallel.token_block to use them all"));
  }
  if (micro_batches < mesh.data_parallel->size()) {
    log::warn(concat("there are fewer micro-batches than ranks, so some ranks only serve experts; ",
                     "lower train.micro_batch_size or raise train.batch_size to use them all"));
  } else if (micro_batches == mesh.data_parallel->size() && config.parallel.overlap &&
             mesh.group_hosts.front() != mesh.group_hosts.back()) {
    log::warn(concat("each rank has one micro-batch, and so nothing to compute while its tokens ",
                     "cross between hosts; halve train.micro_batch_size to overlap the two"));
  }
}

void log_start(const Json& fields) {
  log::info("step 0" + named_values(fields, {"val_loss", "val_score"}));
  log_evaluations(fields);
}

void check_fits(const Config& config, const Job& job, const Hardware& hardware) {
  struct sysinfo host{};
  if (!hardware.shape.on_gpu) sysinfo(&host);
  const auto swap = static_cast<int64_t>(host.totalswap * host.mem_unit);
  const int64_t available = (hardware.device->memory_bytes() + swap) / hardware.ranks_on_device;
  const int64_t weights = estimate_memory(config, hardware.shape).weights;
  job.run_on_all_ranks([&] {
    if (weights <= available) return;
    reject("this model cannot fit: its weights alone take ", as_bytes(weights),
           " on each rank, which has ", as_bytes(available), " of memory",
           hardware.shape.on_gpu ? "" : " and swap",
           ". Make the model smaller, or use more devices; `conclave plan` compares layouts");
  });
}

void warn_if_too_large(const Config& config, const Hardware& hardware) {
  const int64_t needed = estimate_memory(config, hardware.shape).peak();
  const int64_t available = hardware.shape.bytes_per_rank;
  if (needed <= available) return;
  log::warn(concat("this run is unlikely to fit: each rank needs about ", as_bytes(needed),
                   ", and has ", as_bytes(available),
                   ". Lower train.micro_batch_size, set train.recompute, or use more devices; ",
                   "`conclave plan` shows what takes the memory, and what would fit"));
}

Reporter::Reporter(const Config& config, const Hardware& hardware, const Progress& start)
    : hardware_(hardware),
      moe_layers_(ModelSpec(config).moe_layers),
      token_flops_(static_cast<double>(ModelSpec(config).flops_per_token().total())),
      peak_flops_(hardware.is_oversubscribed || !config.trains_by(ObjectiveChoice::cross_entropy)
                      ? 0
                      : peak_flops(*hardware.device, hardware.compute_type()) *
                            static_cast<double>(hardware.shape.ranks)),
      has_capacity_(config.moe.capacity_factor > 0),
      total_steps_(config.train.steps),
      row_tokens_(config.sequence_length()),
      reported_(start) {}

Json Reporter::measure(const Trainer& trainer) {
  const StepMetrics metrics = trainer.metrics();
  const int64_t step = trainer.progress().step;
  const Progress before = std::exchange(reported_, trainer.progress());
  const auto tokens = [&](const Progress& at) {
    return at.sequences * row_tokens_ - at.unfilled + at.sampled;
  };
  const double elapsed = since_report_.seconds();
  const double seconds = elapsed / static_cast<double>(step - before.step);
  const std::vector<double> by_layer = imbalances(metrics.expert_tokens);
  Json unused = Json::array();
  for (const std::vector<int64_t>& counts : metrics.expert_tokens)
    unused.push_back(std::ranges::count(counts, 0));
  Json line = {
      {"step", step},
      {"loss", metrics.loss},
      {"balance_loss", metrics.balance_loss},
      {"z_loss", metrics.z_loss},
      {"grad_norm", metrics.grad_norm},
      {"lr", metrics.lr},
      {"tokens", tokens(reported_)},
      {"tokens_per_second", static_cast<double>(tokens(reported_) - tokens(before)) / elapsed},
      {"step_seconds", seconds},
      {"ranks", hardware_.shape.ranks},
      {"oversubscribed", hardware_.is_oversubscribed},
      {"imbalance", std::ranges::max(by_layer)},
      {"rank_imbalance", metrics.rank_imbalance},
      {"layer_imbalance", by_layer},
      {"router_entropy", metrics.router_entropy},
      {"unused_experts", unused},
      {"expert_tokens", metrics.expert_tokens}};
  if (metrics.tokens.trained < metrics.tokens.inputs)
    line["trained_tokens"] = metrics.tokens.trained;
  for (const auto& [name, value] : metrics.of_objective) line[name] = value;
  if (has_capacity_) line["dropped_share"] = metrics.dropped_share;
  if (const int64_t skips = trainer.skips().total; skips > reported_skips_) {
    line["skipped_updates"] = skips - std::exchange(reported_skips_, skips);
  }
  return line;
}

void Reporter::announce(const Json& line) {
  const int64_t step = line["step"];
  const double left = line["step_seconds"].get<double>() * static_cast<double>(total_steps_ - step);
  const double flops = line["tokens_per_second"].get<double>() * token_flops_;
  log::info(concat(
      "step ", step, "/", total_steps_, "  loss ", fixed(line["loss"], 4),
      named_values(line, {"reward", "reward_accuracy"}), "  ",
      with_commas(std::llround(line["tokens_per_second"].get<double>())), " tokens/s  imbalance ",
      fixed(line["imbalance"], 2), "  ",
      peak_flops_ > 0 ? fixed(100 * flops / peak_flops_, 0) + "% of peak  " : "",
      as_bytes(hardware_.device->peak_bytes()), "  ", as_duration(left), " left",
      has_capacity_ ? "  dropped " + fixed(100 * line["dropped_share"].get<double>(), 1) + "%" : "",
      named_values(line, {"val_loss", "val_score"})));
  log_evaluations(line);
  if (line.contains("skipped_updates")) {
    log::warn(concat("skipped ", plural(line["skipped_updates"], "update"),
                     " for a loss or gradient that was not finite; optimizer.lr may be too high"));
  }
  const std::vector<std::vector<int64_t>> layers = line["expert_tokens"];
  const auto collapsed = std::ranges::find_if(layers, has_collapsed);
  if (!std::exchange(has_collapsed_, collapsed != layers.end()) && has_collapsed_) {
    log::warn(concat("routing has collapsed in layer ", moe_layers_[collapsed - layers.begin()],
                     ": half of its experts get ",
                     "almost no tokens. If that lasts, raise moe.balance_weight or moe.bias_rate"));
  }
  since_report_ = {};
}

}  // namespace conclave
