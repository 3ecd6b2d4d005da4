#include "launch/trial/kernel_choice.h"

#include <iomanip>

#include "core/model/spec.h"
#include "launch/job/log.h"
#include "launch/trial/kept_verdicts.h"

namespace conclave {
namespace {

constexpr int64_t choices_version = 1;
constexpr double most_trial_seconds = 120;

gpu::TrialShape shape_of(const Config& config, const Hardware& hardware, bool is_decoding) {
  const int64_t sequences = std::min(config.train.micro_batch_size, config.train.batch_size);
  const ModelSpec spec(config);
  const int64_t layer = spec.moe_layers.at(0);
  const auto format = [&](const char* matrix) {
    return find_parameter(spec.parameters, BlockNames(layer).feed_forward + matrix)
        .format.value_or(ElementType::bf16);
  };
  return {.tokens = is_decoding ? 1 : sequences * config.model.context_length,
          .width = config.model.emb_dim,
          .experts = ceil_div(config.moe.num_experts, hardware.shape.expert_group),
          .top_k = config.moe.top_k,
          .expert_width = config.moe.expert_dim,
          .activation = config.moe.activation,
          .vocabulary = config.model.vocab_size,
          .exact_gradients = config.parallel.reproducible,
          .expert_bias = config.moe.expert_bias,
          .lora_rank = config.lora.adapts(LoraTarget::experts) ? config.lora.rank : 0,
          .is_inference = is_decoding,
          .routed_width = spec.moe(layer).routed_width(),
          .logit_cap = static_cast<float>(config.model.logit_cap),
          .up_format = format("experts.up"),
          .down_format = format("experts.down")};
}

// The setting that keeps the fused products from this model, or nothing.
std::string obstacle(Fusable operation, const Config& config, const Hardware& hardware) {
  if (hardware.precision != Precision::bf16) return "train.precision is not bf16";
  if (!suits_cutlass(config.model.emb_dim)) return "model.emb_dim is not a multiple of 8";
  if (operation == Fusable::experts && !suits_cutlass(config.moe.expert_dim)) {
    return "moe.expert_dim is not a multiple of 8";
  }
  if (operation == Fusable::experts && !suits_cutlass(config.moe.latent_dim))
    return "moe.latent_dim is not a multiple of 8";
  return "";
}

std::string describe(Fusable operation, const gpu::TrialShape& shape) {
  if (operation == Fusable::head) {
    return concat("the CUTLASS head (", shape.tokens, " tokens, width ", shape.width,
                  ", vocabulary ", shape.vocabulary, ")");
  }
  return concat("the CUTLASS experts (", plural(shape.tokens, "token"), ", width ",
                shape.routed_width, ", top ", shape.top_k, " of ", shape.experts, " of width ",
                shape.expert_width,
                shape.lora_rank > 0 ? concat(", LoRA rank ", shape.lora_rank) : "", ")");
}

// Collective. One rank for each model of GPU finds its verdicts, and the worst of them holds.
std::vector<Verdict> agree_on_verdicts(const Job& job, const Config& config,
                                       const Hardware& hardware, const gpu::TrialShape& shape,
                                       const std::vector<Fusable>& operations) {
  const std::vector<std::string> models =
      gather_texts(*job.world(), hardware.device->model_and_driver());
  const int rank = job.world()->rank();
  Json own = Json::array();
  job.run_with_heartbeat([&] {
    if (std::ranges::find(models, models[rank]) - models.begin() != rank) return;
    const double seconds = std::min(most_trial_seconds, config.parallel.timeout_seconds);
    for (Verdict& verdict : find_verdicts(operations, shape, *hardware.device, seconds)) {
      if (!verdict.fault.empty() && rank > 0) verdict.fault += concat(" (on rank ", rank, ")");
      own.push_back(to_json(verdict));
    }
  });
  // A step takes as long as its slowest rank.
  std::vector<Verdict> worst(operations.size());
  for (const std::string& line : gather_texts(*job.world(), to_line(own))) {
    for (auto next = worst.begin(); const Json& fields : Json::parse(line)) {
      const Verdict verdict = verdict_from_json(fields);
      Verdict& all = *next++;
      if (!verdict.fault.empty() && (all.fault.empty() || !all.is_conclusive)) all = verdict;
      all.fused_seconds = std::max(all.fused_seconds, verdict.fused_seconds);
      all.library_seconds = std::max(all.library_seconds, verdict.library_seconds);
    }
  }
  return worst;
}

// `earlier` is whether a resumed run has used the kernel so far.
bool decide(const std::string& kernel, const Verdict& verdict, const Config& config, bool earlier) {
  const bool is_forced = config.train.gpu_kernels == GpuKernels::cutlass;
  if (verdict.fault.empty()) {
    log::info(concat("trial   ", kernel, ": correct; ", std::setprecision(3),
                     1e3 * verdict.fused_seconds, " ms, against ", 1e3 * verdict.library_seconds,
                     " ms for the library's"));
    return is_forced || earlier || config.parallel.reproducible ||
           verdict.fused_seconds < verdict.library_seconds;
  }
  if (is_forced && !verdict.is_conclusive) {
    log::warn(concat("using ", kernel, " unchecked, as train.gpu_kernels asks: ", verdict.fault));
    return true;
  }
  const std::string fault = concat(
      "cannot use ", kernel, ": ", verdict.fault,
      verdict.is_conclusive ? concat(". To try again, delete ", verdicts_folder().string()) : "");
  if (is_forced || (earlier && config.parallel.reproducible)) {
    throw AgreedFailure(concat(fault, ". To go on with the library's products, which round ",
                               "differently, set train.gpu_kernels to library"));
  }
  log::warn(fault + ". The library's products take over");
  return false;
}

}  // namespace

void choose_gpu_kernels(const Job& job, const Config& config, Hardware& hardware,
                        const ChoiceRequest& request) {
  if (!hardware.shape.on_gpu || config.train.kernels == KernelChoice::reference ||
      config.train.gpu_kernels == GpuKernels::library) {
    return;
  }
  const bool is_forced = config.train.gpu_kernels == GpuKernels::cutlass;
  const auto used_earlier = [&](Fusable one) {
    return request.earlier && (*request.earlier)[static_cast<size_t>(one)];
  };
  std::vector<Fusable> candidates;
  for (const Fusable operation : request.operations) {
    const std::string cause = obstacle(operation, config, hardware);
    if (is_forced && !cause.empty()) {
      throw AgreedError(concat("train.gpu_kernels is cutlass, but ", cause, ". Set it to auto"));
    }
    const bool keeps_library = request.earlier && !used_earlier(operation) && !is_forced;
    if (cause.empty() && !keeps_library) candidates.push_back(operation);
  }
  if (candidates.empty()) return;
  if (on_any_rank(*job.world(), !hardware.device->cutlass_runner())) {
    const std::string message =
        "this build has no CUTLASS, whose fused products docs/gpu.md describes";
    if (is_forced || (request.earlier && config.parallel.reproducible)) {
      throw AgreedError(message + ", but this run needs them. Set train.gpu_kernels to library");
    }
    return log::warn(message);
  }
  const gpu::TrialShape shape = shape_of(config, hardware, request.is_decoding);
  const std::vector<Verdict> verdicts = agree_on_verdicts(job, config, hardware, shape, candidates);
  for (size_t i = 0; i < candidates.size(); ++i) {
    hardware.gpu.uses_cutlass[static_cast<size_t>(candidates[i])] =
        decide(describe(candidates[i], shape), verdicts[i], config, used_earlier(candidates[i]));
  }
}

std::optional<KernelChoices> read_kernel_choices(const Job& job, const Path& run) {
  const Path file = run / "kernels.json";
  std::string text;
  job.run_on_all_ranks([&] {
    if (job.is_leader() && std::filesystem::exists(file)) text = read_file(file, 1 << 16);
  });
  text = broadcast_text(*job.world(), text);
  if (text.empty()) return {};
  KernelChoices choices{};
  job.run_on_all_ranks([&] {
    with_json(text, file.string(), [&](const nlohmann::json& fields) {
      if (whole_number(fields.at("version")) > choices_version) {
        reject(file.string(), ": this file has a later format version; use a newer Conclave");
      }
      for (size_t i = 0; i < choices.size(); ++i)
        choices[i] = fields.at(fusable_names[i]) == "cutlass";
    });
  });
  return choices;
}

void write_kernel_choices(const Path& run, const KernelChoices& choices) {
  Json fields = {{"format", "conclave-kernels"}, {"version", choices_version}};
  for (size_t i = 0; i < choices.size(); ++i)
    fields[fusable_names[i]] = choices[i] ? "cutlass" : "library";
  write_file(run / "kernels.json", to_line(fields) + "\n");
}

}  // namespace conclave
