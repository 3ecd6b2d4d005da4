#include "launch/config/consistency.h"

#include <algorithm>

#include "core/chat/date.h"
#include "core/formats/families/family.h"
#include "core/model/spec.h"
#include "launch/config/cuda_graph.h"

namespace conclave {
namespace {

void check_rope(const ModelConfig& model, const Settings& settings) {
  const RopeConfig& rope = model.rope;
  if (model.positions != Positions::rope &&
      (model.rope_dim > 0 || rope.scaling != RopeScaling::none)) {
    conflict(settings, model.rope_dim > 0 ? "model.rope_dim" : "model.rope_scaling",
             "needs model.positions: rope");
  }
  if (model.rotary_size() % 2 != 0) {
    conflict(settings, model.rope_dim > 0 ? "model.rope_dim" : "model.head_dim", "is ",
             model.rotary_size(), ", but model.positions: rope needs an even number");
  }
  if (model.rope_dim > model.head_dim) {
    conflict(settings, "model.rope_dim", "is ", model.rope_dim, ", more than model.head_dim (",
             model.head_dim, ")");
  }
  if (rope.scaling == RopeScaling::llama3 && rope.high_freq_factor <= rope.low_freq_factor) {
    conflict(settings, "model.rope_high_freq_factor", "must be above model.rope_low_freq_factor");
  }
  if (rope.scaling == RopeScaling::yarn && model.rope_theta <= 1) {
    conflict(settings, "model.rope_theta", "must be above 1 with model.rope_scaling: yarn");
  }
}

void check_layers(const Config& config, const Settings& settings) {
  const ModelConfig& model = config.model;
  for (const auto& [key, layers] : ModelConfig::layer_lists(model)) {
    if (layers->empty() || layers->back() < model.num_layers) continue;
    conflict(settings, key, "has layer ", layers->back(), ", but layers are numbered from 0, and ",
             "model.num_layers is ", model.num_layers);
  }
  const auto keep_apart = [&](const char* key, const std::vector<int64_t>& layers,
                              const char* other_key, const std::vector<int64_t>& others) {
    const auto both = std::ranges::find_first_of(layers, others);
    if (both != layers.end())
      conflict(settings, key, "has layer ", *both, ", as ", other_key, " does");
  };
  const std::vector<int64_t>& unmixed = model.feed_forward_only_layers;
  keep_apart("model.mixer_only_layers", model.mixer_only_layers, "model.dense_layers",
             model.dense_layers);
  keep_apart("model.mixer_only_layers", model.mixer_only_layers, "model.feed_forward_only_layers",
             unmixed);
  keep_apart("model.delta_layers", model.recurrent.delta_layers, "model.feed_forward_only_layers",
             unmixed);
  keep_apart("model.mamba_layers", model.recurrent.mamba_layers, "model.feed_forward_only_layers",
             unmixed);
  if (std::ssize(model.dense_layers) + std::ssize(model.mixer_only_layers) == model.num_layers) {
    conflict(settings,
             model.dense_layers.empty() ? "model.mixer_only_layers" : "model.dense_layers",
             model.dense_layers.empty() || model.mixer_only_layers.empty()
                 ? "has"
                 : "and model.mixer_only_layers have",
             " every layer. For a dense model, set moe.num_experts to 1 instead");
  }
  if (config.moe.shared_gate && config.moe.shared_experts == 0) {
    conflict(settings, "moe.shared_gate", "needs moe.shared_experts");
  }
  if (!model.family.empty() && !find_family(model.family)) {
    conflict(settings, "model.family", "is \"", model.family.substr(0, 80), "\"; expected one of ",
             published_families());
  }
}

void check_fine_tuning(const Config& config, const Settings& settings) {
  if (config.train.epochs > 0 && config.train.tokens > 0) {
    conflict(settings, "train.epochs", "and train.tokens both set the run's length; keep one");
  }
  if (!config.data.date.empty() && !is_date(config.data.date)) {
    conflict(settings, "data.date", "must be a date such as 2026-01-31");
  }
  const std::vector<std::string>& targets = config.lora.targets;
  const auto is_known = [](const std::string& name) {
    return name == "attention" || name == "experts";
  };
  if (targets.empty() || !std::ranges::all_of(targets, is_known)) {
    conflict(settings, "lora.targets", "must list attention, experts or both");
  }
  if (const std::vector<int64_t>& tokens = config.lora.tokens; !tokens.empty()) {
    if (!config.lora.is_on())
      conflict(settings, "lora.tokens",
               "needs lora.rank; without it every token's rows are trained");
    if (tokens.back() >= config.model.vocab_size + std::ssize(config.data.new_tokens))
      conflict(settings, "lora.tokens", "has ", tokens.back(),
               ", which is not below model.vocab_size");
  }
  if (!config.lora.is_on() && config.lora.base_format > BaseFormat::bf16) {
    conflict(settings, "lora.base_format",
             "needs lora.rank, since quantised weights cannot be trained");
  }
  if (config.lora.is_on() && config.moe.balance_counts == BalanceCounts::previous_step) {
    conflict(settings, "moe.balance_counts", "is previous_step, which needs state that a LoRA ",
             "checkpoint does not hold. Set it to micro_batch");
  }
}

void check_objective(const Config& config, const Settings& settings) {
  if (!config.distill.teacher.empty() && !config.trains_by(ObjectiveChoice::distill))
    conflict(settings, "distill.teacher", "needs train.objective: distill");
  if (config.train.cuda_graph && !config.trains_by(ObjectiveChoice::cross_entropy))
    conflict(settings, "train.cuda_graph", "needs train.objective: cross_entropy");
  if (config.is_on_policy() && config.train.tokens > 0) {
    conflict(settings, "train.tokens", "cannot be used with completions, whose lengths are not ",
             "known beforehand. Set train.steps or train.epochs");
  }
  if (config.checkpoint.keep_best && config.checkpoint.keep == 0)
    conflict(settings, "checkpoint.keep_best", "needs a checkpoint.keep of at least 1");
}

void check_routing(const MoeConfig& moe, const Settings& settings) {
  if (moe.top_k > moe.num_experts) {
    conflict(settings, "moe.top_k", "is ", moe.top_k, ", more than moe.num_experts (",
             moe.num_experts, ")");
  }
  if (moe.num_experts % moe.num_groups != 0) {
    conflict(settings, "moe.num_groups", "is ", moe.num_groups,
             ", which does not divide moe.num_experts (", moe.num_experts, ")");
  }
  if (moe.top_groups > moe.num_groups) {
    conflict(settings, "moe.top_groups", "is ", moe.top_groups, ", more than moe.num_groups (",
             moe.num_groups, ")");
  }
  if (const int64_t allowed = moe.num_experts / moe.num_groups * moe.top_groups;
      allowed < moe.top_k) {
    conflict(settings, "moe.top_groups", "leaves a token ", plural(allowed, "expert"),
             ", fewer than moe.top_k (", moe.top_k, ")");
  }
  if (moe.balance_loss == BalanceLoss::importance_load &&
      (moe.selection_bias || moe.top_groups < moe.num_groups)) {
    conflict(settings, "moe.balance_loss", "is importance_load, which assumes that the highest ",
             "scores win. With moe.selection_bias or moe.top_groups, use switch or none");
  }
}

}  // namespace

void check_consistency(const Config& config, const Settings& settings) {
  const ModelConfig& model = config.model;
  check_mixers(model, [&](const std::string& key, const std::string& reason) {
    conflict(settings, key, reason);
  });
  check_rope(model, settings);
  check_layers(config, settings);
  check_fine_tuning(config, settings);
  check_objective(config, settings);
  check_routing(config.moe, settings);
  check_graph_settings(config, settings);
  if (config.parallel.pipeline > model.num_layers) {
    conflict(settings, "parallel.pipeline", "is ", config.parallel.pipeline,
             ", more than model.num_layers (", model.num_layers, ")");
  }
  if (config.micro_batch_tokens() * config.moe.top_k > most_assignments) {
    conflict(settings, "train.micro_batch_size",
             "times model.context_length times moe.top_k must be at most ",
             with_commas(most_assignments));
  }
  if (config.optimizer.schedule != LrSchedule::constant &&
      config.optimizer.min_lr > config.optimizer.lr) {
    conflict(settings, "optimizer.min_lr", "is ", config.optimizer.min_lr,
             ", more than optimizer.lr (", config.optimizer.lr, ")");
  }
  if (const size_t count = config.data.weights.size();
      count > 0 && count != config.data.train.size()) {
    conflict(settings, "data.weights", "needs one number for each of the ",
             config.data.train.size(), " entries of data.train, but it has ", count);
  }
  if (const size_t count = config.data.validation_names.size();
      count > 0 && count != config.data.validation.size()) {
    conflict(settings, "data.validation_names", "needs one name for each of the ",
             config.data.validation.size(), " entries of data.validation, but it has ", count);
  }
  if (config.parallel.reproducible && config.train.kernels == KernelChoice::reference) {
    conflict(settings, "parallel.reproducible", "needs train.kernels: tuned, since the order of ",
             "LibTorch's own sums changes with the layout");
  }
  if (config.parallel.context > 1 && config.train.kernels == KernelChoice::reference) {
    conflict(settings, "parallel.context", "needs train.kernels: tuned, since the reference ",
             "router takes a micro-batch whole");
  }
  if (config.train.gpu_kernels == GpuKernels::cutlass &&
      config.train.kernels == KernelChoice::reference) {
    conflict(settings, "train.gpu_kernels", "is cutlass, which needs train.kernels: tuned");
  }
  if (settings.contains("output") && config.output.empty())
    conflict(settings, "output", "is empty");
}

}  // namespace conclave
