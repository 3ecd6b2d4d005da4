#include "parallel/estimate/footprint.h"

#include <algorithm>
#include <cmath>

#include "core/model/spec.h"
#include "core/optim/adamw_state.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

// The cap keeps the totals of an absurdly large model within int64.
int64_t bytes(double count) { return std::llround(std::min(count, 1e18)); }

constexpr int64_t optimizer_state_bytes = 4 * std::ssize(adamw_state_prefixes);

int64_t gradient_bytes(const Config& config) { return config.parallel.reproducible ? 8 : 4; }

// The mean number of ranks or hosts that a token is sent to, if `destinations` of them hold equal
// shares of the experts.
double destinations_reached(const MoeConfig& moe, int64_t destinations) {
  const double used = std::min(destinations, moe.num_experts);
  double missed = 1;
  for (int64_t i = 0; i < moe.top_k; ++i) {
    missed *= std::max(0.0, moe.num_experts * (1 - 1 / used) - i) / (moe.num_experts - i);
  }
  return std::min(used * (1 - missed), std::ceil(used / moe.num_groups) * moe.top_groups);
}

}  // namespace

RankShare::RankShare(const Config& config, const JobShape& job) {
  const ParameterCounts counts = ModelSpec(config).counts();
  const TrainConfig& train = config.train;
  const double experts = config.moe.num_experts;
  const double held = ceil_div(config.moe.num_experts, job.expert_group) / experts;
  const double dense_adapters = counts.adapters - counts.adapters_in_experts;
  dense_parameters = counts.total - counts.in_experts + dense_adapters;
  expert_parameters = (counts.in_experts + counts.adapters_in_experts) * held;
  const bool is_frozen = config.lora.rank > 0;
  trained_dense = is_frozen ? dense_adapters : dense_parameters;
  trained_experts = is_frozen ? counts.adapters_in_experts * held : expert_parameters;
  optimized_parameters = (trained_dense + trained_experts * job.expert_group) / job.ranks;
  const double length = config.model.context_length;
  const int64_t each_round = train.micro_batch_size * job.ranks;
  const auto taken_by_first = [&](int64_t ranks) {
    const int64_t size = train.micro_batch_size * ranks;
    const int64_t full_rounds = train.batch_size / each_round;
    return length * (full_rounds * size + std::min(train.batch_size % each_round, size));
  };
  rounds = ceil_div(train.batch_size, each_round);
  micro_batch_tokens = length * std::min(train.micro_batch_size, train.batch_size);
  tokens = taken_by_first(1);
  served_tokens = taken_by_first(job.expert_group) * held;
}

Memory estimate_memory(const Config& config, const JobShape& job) {
  const ModelConfig& model = config.model;
  const MoeConfig& moe = config.moe;
  const RankShare share(config, job);
  const double held = share.dense_parameters + share.expert_parameters;
  const double element = job.element_bytes();
  const double row = element * model.emb_dim;
  const double tokens = share.micro_batch_tokens;
  const double served = share.served_tokens * tokens / share.tokens;
  const double received =
      job.expert_group > 1 ? served * destinations_reached(moe, job.expert_group) : 0;

  // The bytes that one micro-batch saves in all blocks and in the largest, and the most that the
  // experts of any block need while they run.
  const ModelSpec spec(config);
  const bool may_use_library = job.on_gpu && config.train.gpu_kernels != GpuKernels::cutlass;
  double all_blocks = 0;
  double largest_block = 0;
  double experts = 0;
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    const LayerCost cost = spec.block_cost(layer, job.on_gpu);
    const double dispatched = std::ranges::binary_search(spec.moe_layers, layer) ? received : 0;
    const double block = tokens * (element * cost.saved + 4.0 * cost.saved_fp32) +
                         dispatched * row + served * cost.saved_by_experts * element;
    all_blocks += block;
    largest_block = std::max(largest_block, block);
    experts = std::max(
        experts,
        served * (cost.expert_workspace + (may_use_library ? cost.gathered_copies : 0)) * element);
  }
  // The library's grouped product returns a layer's weight gradients before they are added.
  if (may_use_library) experts += element * share.trained_experts / std::ssize(spec.moe_layers);

  // On a GPU, an adapter's update is a tensor of its own before it is added.
  if (job.on_gpu && config.lora.adapts(LoraTarget::experts)) experts += served * moe.top_k * row;

  const double stream = tokens * (row + 4 * model.emb_dim);
  const double micro_batch =
      config.train.recompute ? largest_block + model.num_layers * stream : all_blocks;
  // In pairs, a pair enters its first block before the previous pair has left its last.
  const bool in_pairs = config.parallel.overlap && job.expert_group > 1;
  const double in_flight = in_pairs ? std::min(share.rounds, 2.0) : 1;
  const double next_pair = in_pairs && share.rounds > 2 ? 2 * largest_block : 0;

  const double chunk = std::min(tokens, job.on_gpu ? 4096.0 : 1024.0);
  const double head = chunk * (element * model.vocab_size + 64.0 * model.emb_dim);
  // MPI receives the other ranks' parts of a gradient before it adds them.
  const int64_t replicas = job.ranks / job.expert_group;
  const double summed = job.on_gpu ? 0
                                   : share.trained_dense * (1 - 1.0 / job.ranks) +
                                         share.trained_experts * (1 - 1.0 / replicas);
  return {
      .weights = bytes(held * element),
      .gradients = bytes((share.trained_dense + share.trained_experts) * gradient_bytes(config)),
      .optimizer = bytes(share.optimized_parameters * (optimizer_state_bytes + (job.bf16 ? 4 : 0))),
      .activations = bytes(in_flight * micro_batch + next_pair),
      .buffers = bytes(head + experts + in_flight * (4 * received * row + 3 * stream) +
                       summed * gradient_bytes(config)),
      .checkpoint = bytes(job.on_gpu || config.checkpoint.every == 0
                              ? 0
                              : (4 + optimizer_state_bytes) * share.optimized_parameters),
      .runtime = int64_t{job.on_gpu ? 1536 : 170} << 20};
}

Traffic estimate_traffic(const Config& config, const JobShape& job) {
  const MoeConfig& moe = config.moe;
  const RankShare share(config, job);
  // Each pass has a dispatch and a combine, and recomputation adds one more dispatch.
  const double each_destination = share.tokens * std::ssize(ModelSpec(config).moe_layers) *
                                  config.model.emb_dim * job.element_bytes();
  const auto token_bytes = [&](int64_t destinations) {
    const double out = destinations_reached(moe, destinations);
    const double back = config.parallel.reproducible ? moe.top_k : out;
    return each_destination * (1 - 1.0 / destinations) *
           ((config.train.recompute ? 3 : 2) * out + 2 * back);
  };
  const int64_t replicas = job.ranks / job.expert_group;
  const double dense = share.trained_dense * (1 - 1.0 / job.ranks);
  const double experts = share.trained_experts * (1 - 1.0 / replicas);

  // A ring of ranks crosses out of each host once, so the host's ranks share that traffic.
  const int64_t replicas_per_host = ceil_div(job.ranks_per_host, job.expert_group);
  const double crossing = (job.ranks > job.ranks_per_host ? dense / job.ranks_per_host : 0) +
                          (replicas > replicas_per_host ? experts / replicas_per_host : 0);
  const int64_t group_hosts = ceil_div(job.expert_group, job.ranks_per_host);
  const double crossing_tokens = config.parallel.reproducible && group_hosts > 1
                                     ? token_bytes(job.expert_group) * (1 - 1.0 / group_hosts)
                                     : token_bytes(group_hosts);
  return {.tokens = bytes(token_bytes(job.expert_group)),
          .gradients = bytes((dense + experts) * gradient_bytes(config)),
          .weights = bytes((dense + experts) * job.element_bytes()),
          .between_hosts =
              bytes(crossing_tokens + crossing * (gradient_bytes(config) + job.element_bytes()))};
}

}  // namespace conclave
