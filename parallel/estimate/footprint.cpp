#include "parallel/estimate/footprint.h"

#include <algorithm>
#include <cmath>

#include "core/model/catalogue.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

// Totals may pass what a whole number holds, for a model that no machine holds either.
int64_t bytes(double count) { return std::llround(std::min(count, 1e18)); }

int64_t gradient_bytes(const Config& config) { return config.parallel.reproducible ? 8 : 4; }

// How many of `places`, which share the experts evenly, a token has to visit.
double places_visited(const MoeConfig& moe, int64_t places) {
  const double used = std::min(places, moe.num_experts);
  double missed = 1;
  for (int64_t i = 0; i < moe.top_k; ++i) {
    missed *= std::max(0.0, moe.num_experts * (1 - 1 / used) - i) / (moe.num_experts - i);
  }
  return std::min(used * (1 - missed), std::ceil(used / moe.num_groups) * moe.top_groups);
}

// What one token leaves in one layer for the backward pass, outside the routed experts.
double kept_by_token(const Config& config, const JobShape& job, double projection) {
  const ModelConfig& model = config.model;
  const MoeConfig& moe = config.moe;
  const double heads = 2 * (model.num_heads + model.num_kv_heads) * model.head_dim;
  const double prepared = job.on_gpu ? (model.num_heads + model.num_kv_heads) * model.head_dim : 0;
  return job.element_bytes() *
             (2 * model.emb_dim + heads + prepared + moe.shared_experts * projection) +
         4 * (2 * model.emb_dim + moe.num_experts * (moe.use_noisy_top_k ? 4 : 3));
}

}  // namespace

RankShare::RankShare(const Config& config, const JobShape& job) {
  const ParameterCounts counts = count_parameters(config.model, config.moe);
  const TrainConfig& train = config.train;
  const double experts = config.moe.num_experts;
  const double held = ceil_div(config.moe.num_experts, job.expert_group) / experts;
  dense_parameters = counts.total - counts.in_experts;
  expert_parameters = counts.in_experts * held;
  optimized_parameters = (dense_parameters + expert_parameters * job.expert_group) / job.ranks;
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
  const double projection = moe.expert_dim * (moe.activation == Activation::swiglu ? 2 : 1);
  const double received = job.expert_group > 1 ? served * places_visited(moe, job.expert_group) : 0;

  const double layer = tokens * kept_by_token(config, job, projection) + received * row +
                       served * moe.top_k * projection * element;
  const double inputs = tokens * (row + 4 * model.emb_dim);
  const double trip =
      config.train.recompute ? layer + model.num_layers * inputs : model.num_layers * layer;
  const bool staggers = config.parallel.overlap && job.expert_group > 1;
  const double trips = staggers ? std::min(share.rounds, 2.0) : 1;
  const double turning = staggers && share.rounds > 2 ? 2 * layer : 0;  // the next pair's first

  const double chunk = std::min(tokens, job.on_gpu ? 4096.0 : 1024.0);
  const double head = chunk * (element * model.vocab_size + 64.0 * model.emb_dim);
  const double experts =
      served * moe.top_k * (job.on_gpu ? 3 * row + element * moe.expert_dim : row) +
      (job.on_gpu ? element * share.expert_parameters / model.num_layers : 0);
  // MPI receives the other ranks' parts of a gradient before it adds them.
  const int64_t replicas = job.ranks / job.expert_group;
  const double summed = job.on_gpu ? 0
                                   : share.dense_parameters * (1 - 1.0 / job.ranks) +
                                         share.expert_parameters * (1 - 1.0 / replicas);
  return {.weights = bytes(held * element),
          .gradients = bytes(held * gradient_bytes(config)),
          .optimizer = bytes(share.optimized_parameters * (job.bf16 ? 12 : 8)),
          .activations = bytes(trips * trip + turning),
          .buffers = bytes(head + experts + trips * (4 * received * row + 3 * inputs) +
                           summed * gradient_bytes(config)),
          .checkpoint = bytes(
              job.on_gpu || config.checkpoint.every == 0 ? 0 : 12 * share.optimized_parameters),
          .runtime = int64_t{job.on_gpu ? 1536 : 170} << 20};
}

Traffic estimate_traffic(const Config& config, const JobShape& job) {
  const MoeConfig& moe = config.moe;
  const RankShare share(config, job);
  // Out and back, in both passes; recomputing sends them out once more.
  const double each_place =
      share.tokens * config.model.num_layers * config.model.emb_dim * job.element_bytes();
  const auto token_bytes = [&](int64_t places) {
    const double out = places_visited(moe, places);
    const double back = config.parallel.reproducible ? moe.top_k : out;
    return each_place * (1 - 1.0 / places) * ((config.train.recompute ? 3 : 2) * out + 2 * back);
  };
  const int64_t replicas = job.ranks / job.expert_group;
  const double dense = share.dense_parameters * (1 - 1.0 / job.ranks);
  const double experts = share.expert_parameters * (1 - 1.0 / replicas);

  // A ring leaves each host once, and the ranks there share that.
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
