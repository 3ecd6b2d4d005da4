#include "parallel/estimate/footprint.h"

#include "core/kernels/ops/head_spec.h"
#include "core/model/spec.h"
#include "core/optim/optimizer.h"
#include "parallel/estimate/replay.h"

namespace conclave {
namespace {

// The bytes that one micro-batch takes in a stage.
struct StageBytes {
  std::vector<UnitBytes> units;
  double stream = 0;     // the residual stream
  double received = 0;   // the rows that one dispatch brings
  double workspace = 0;  // the most that any attention or experts need while they run
};

StageBytes count_blocks(const Config& config, const JobShape& job, const Workload& workload,
                        const RankShare& share) {
  const double element = job.element_bytes();
  const double row = element * config.model.emb_dim;
  const double routed_row = config.moe.latent_dim > 0 ? element * config.moe.latent_dim : row;
  const double tokens = share.micro_batch_tokens;
  // Past twice its share, a rank's experts run in pieces.
  const double served = share.served_tokens * tokens / share.tokens *
                        std::min(workload.expert_loads.empty() ? 1 : share.lending.imbalance, 2.0);
  const bool may_use_library = job.on_gpu && config.train.gpu_kernels != GpuKernels::cutlass;
  StageBytes bytes{.units = std::vector<UnitBytes>(workload.units.size()),
                   .stream = tokens * config.model.emb_dim * (element + 4)};
  if (job.expert_group > 1)
    bytes.received = served * destinations_reached(config.moe, job.expert_group) * routed_row;
  for (int64_t layer = share.schedule.part.first_layer; layer < share.schedule.part.end_layer;
       ++layer) {
    const UnitLoad& load = workload.units[layer_unit(layer)];
    const LayerCost& cost = load.cost;
    UnitBytes& block = bytes.units[layer_unit(layer)];
    const double dispatched = load.is_moe ? bytes.received : 0;
    const bool is_shared = job.context > 1;
    const double saved =
        cost.saved + (job.bf16 ? 0 : cost.unfused_copies) + (is_shared ? cost.saved_twice : 0);
    const double by_heads = cost.attention_workspace + (is_shared ? 2 * cost.exchanged : 0);
    const double narrow = element * (tokens * saved + served * cost.saved_by_experts) + dispatched;
    block.input = bytes.stream + element * tokens * cost.never_dropped;
    block.saved = narrow + 4 * tokens * cost.saved_fp32;
    // Each product keeps its input, and the gradient of its output in that output's place.
    const double activated =
        load.is_moe ? element * served * config.moe.top_k * config.moe.expert_dim : 0;
    const double copies = may_use_library ? element * served * cost.gathered_copies : 0;
    if (!config.lora.is_on())
      block.deferred =
          narrow + activated + copies + tokens * row + std::max(tokens * row, dispatched);
    // The library's grouped product returns a layer's weight gradients before they are added.
    const double returned =
        may_use_library ? element * load.trained.experts * share.expert_share : 0;
    // It also has an adapter's update as a tensor of its own, before that is added.
    const double update = may_use_library && config.lora.adapts(LoraTarget::experts)
                              ? served * config.moe.top_k * routed_row
                              : 0;
    bytes.workspace =
        std::max({bytes.workspace, element * tokens * by_heads * head_imbalance(config, job),
                  element * served * cost.expert_workspace + copies + returned + update});
  }
  return bytes;
}

// What GatheredUnits holds of each unit. Embeddings that two stages share are never sharded.
void count_gathered(const Config& config, const JobShape& job, const Workload& workload,
                    const RankShare& share, std::vector<UnitBytes>& units) {
  const auto sharded = [&](const Tally& parameters) {
    return parameters.matrices +
           (job.expert_replicas() > 1 ? parameters.experts * share.expert_share : 0);
  };
  const auto add = [&](const UnitLoad& load, UnitBytes& unit) {
    unit.weights += sharded(load.held_bytes(job.element_bytes()));
    unit.gradients += sharded(load.trained) * gradient_bytes(config);
  };
  for (size_t unit = 0; unit < units.size(); ++unit) add(workload.units[unit], units[unit]);
  if (job.stages == 1) add(workload.tied, units[0]);
}

// The optimizers' state, and the part of the master weights that the weights leave out.
double optimizer_bytes(const Config& config, const JobShape& job, const RankShare& share) {
  const auto size = [&](ParameterKind kind) {
    return has_bf16_state(config.optimizer, kind) ? 2 : 4;
  };
  const Tally& state = share.update.state;
  return state.matrices * size(ParameterKind::matrix) +
         state.experts * size(ParameterKind::expert) + state.small * size(ParameterKind::vector) +
         (share.optimized.matrices + share.optimized.experts) * (4 - job.element_bytes());
}

// An update on whole matrices has their directions in bf16: one layer's, or else all dense ones and
// their whole copies. It takes the place of the activations.
double update_bytes(const Config& config, const JobShape& job, const RankShare& share) {
  const Tally& whole = share.update.whole;
  const double layer = whole.total() / std::max(1.0, share.layers());
  const double dense = job.dense_replicas() > 1 ? 2 * whole.matrices : 0;
  return 2 * std::max(layer, dense) +
         optimizer_named(config.optimizer.name).workspace_bytes(layer, job.on_gpu);
}

// The temporaries of the forward and backward passes.
double pass_bytes(const Config& config, const JobShape& job, const RankShare& share,
                  const StageBytes& bytes) {
  const double head =
      share.schedule.part.has_head || share.schedule.part.helps_with_head()
          ? head_workspace_bytes(share.micro_batch_tokens, config.model.emb_dim,
                                 config.model.vocab_size, job.element_bytes(), job.on_gpu,
                                 config.parallel.reproducible ? 0 : job.bytes_per_rank)
          : 0;
  const double between_stages = job.stages > 1 ? 2 * bytes.stream : 0;
  const double side_by_side = share.schedule.interleaves() ? std::min(share.rounds(), 2.0) : 1;
  return head + bytes.workspace +
         side_by_side * (4 * bytes.received + 3 * bytes.stream + between_stages);
}

// One sequence of `length` tokens, with its logits.
double sequence_bytes(Config config, const JobShape& job, const ModelPart& part, int64_t length) {
  config.model.context_length = length;
  const ModelSpec spec(config);
  double bytes = part.has_head ? (job.on_gpu ? 48.0 : 4.0) * config.model.vocab_size : 0;
  for (int64_t layer = part.first_layer; layer < part.end_layer; ++layer) {
    const LayerCost cost = spec.block_cost(layer, job.on_gpu);
    const int64_t replayed = config.parallel.reproducible ? cost.replayed : 0;
    bytes += (cost.cached + replayed) * job.element_bytes() + 4 * cost.cached_fp32;
  }
  return bytes;
}

// A full batch of the longest sequences, for a step or for data.answers.
double cache_bytes(const Config& config, const JobShape& job, const ModelPart& part) {
  constexpr int64_t assumed_prompt = 1024;
  const int64_t context = config.model.context_length;
  const auto batch = static_cast<double>(config.train.generation_batch);
  double bytes = 0;
  if (config.is_on_policy()) {
    const int64_t samples = config.step_sequences() / config.train.batch_size;
    const double of_step = samples * ceil_div(config.train.batch_size, job.dense_replicas());
    bytes = std::min(batch, of_step) * sequence_bytes(config, job, part, context);
  }
  if (config.data.answers.empty()) return bytes;
  const AnswersConfig& answers = config.answers;
  const int64_t prompt =
      answers.longest_prompt > 0 ? answers.longest_prompt : std::min(context, assumed_prompt);
  return std::max(bytes, batch * sequence_bytes(config, job, part, prompt + answers.max_tokens));
}

// The teacher's head stays whole through a step, with its input for every target.
double teacher_bytes(const Config& config, const JobShape& job, const RankShare& share) {
  const Config& teacher = *config.distill.teacher_config;
  JobShape own = job;
  own.expert_group = teacher_expert_group(teacher, job);
  own.stages = std::min(job.stages, teacher.model.num_layers);
  Config placed = teacher;
  placed.parallel = config.parallel;
  const double row = teacher.model.emb_dim * job.element_bytes();
  const double gathered = share.schedule.shards_weights ? row * teacher.model.vocab_size : 0;
  const double results =
      row * share.tokens + gathered + 10 * divergence_chunk * share.micro_batch_tokens;
  return estimate_memory(placed, own).weights + (share.schedule.part.has_head ? results : 0);
}

Memory memory_of_stage(const Config& config, const JobShape& job, const Workload& workload,
                       const RankShare& share) {
  const bool is_sharded = share.schedule.shards_weights;
  const double element = job.element_bytes();
  const auto kept = [&](const Tally& own, const Tally& tied) {
    return tied.matrices +
           (is_sharded ? own.matrices / job.dense_replicas() + own.experts / job.expert_replicas()
                       : own.matrices + own.experts);
  };
  StageBytes bytes = count_blocks(config, job, workload, share);
  if (is_sharded) count_gathered(config, job, workload, share, bytes.units);
  const Peaks peaks = replay(shortened(share.schedule), bytes.units);

  const double optimizer = optimizer_bytes(config, job, share);
  const Tally& own = share.optimized;
  const double spare = job.spare_experts / (share.expert_share * config.moe.num_experts);
  const bool saves_copy = !job.on_gpu && config.checkpoint.every > 0 && config.checkpoint.keep > 0;
  const double weights =
      kept(share.held_bytes, share.tied.held_bytes(element)) + share.held_bytes.small;
  const double second = config.distill.teacher_config    ? teacher_bytes(config, job, share)
                        : config.keeps_reference_model() ? weights
                                                         : 0;
  return {
      .weights = whole_bytes(weights),
      .gradients = whole_bytes((kept(share.trained, share.tied.trained) + share.trained.small) *
                               gradient_bytes(config)),
      .optimizer = whole_bytes(optimizer),
      .copies = whole_bytes(
          spare * (share.held_bytes.experts + share.trained.experts * gradient_bytes(config))),
      .activations = whole_bytes(peaks.activations),
      .buffers = whole_bytes(pass_bytes(config, job, share, bytes) + peaks.gathered +
                             std::max(0.0, update_bytes(config, job, share) - peaks.activations)),
      .checkpoint = whole_bytes(
          saves_copy ? optimizer + (own.matrices + own.experts) * element + own.small * 4 : 0),
      .runtime = int64_t{job.on_gpu ? 1536 : 170} << 20,
      .teacher = whole_bytes(second),
      .cache = whole_bytes(cache_bytes(config, job, share.schedule.part))};
}

}  // namespace

int64_t teacher_expert_group(const Config& teacher, const JobShape& job) {
  int64_t size = std::min(teacher.moe.num_experts, std::max(job.ranks_per_host, job.expert_group));
  while (job.dense_replicas() % size != 0) --size;
  return size;
}

Memory estimate_memory(const Config& config, const JobShape& job, const Workload& workload) {
  std::vector<Memory> stages;
  for (const RankShare& share : shares_by_stage(config, job, workload)) {
    stages.push_back(memory_of_stage(config, job, workload, share));
  }
  if (job.bytes_per_rank > 0 &&
      std::ranges::max(stages, {}, &Memory::peak).peak() > job.bytes_per_rank / 4 * 3) {
    for (Memory& memory : stages) memory.checkpoint = 0;
  }
  return std::ranges::max(stages, {}, &Memory::peak);
}

}  // namespace conclave
