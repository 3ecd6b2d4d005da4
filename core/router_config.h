#pragma once

// The keys of the `moe` section that decide how tokens are routed. The router's kernels take this
// struct by value on any device, so it holds only numbers, flags and enumerations.

#include <array>
#include <cstdint>

namespace conclave {

// How a token's scores become its affinities for the experts. The names are in the same order.
enum class Scoring : std::uint8_t { softmax, sigmoid };
inline constexpr std::array scoring_names{"softmax", "sigmoid"};

enum class BalanceLoss : std::uint8_t { switch_loss, importance_load, none };
enum class BalanceCounts : std::uint8_t { micro_batch, previous_step };

struct RouterConfig {
  int64_t num_experts = 8;
  int64_t top_k = 2;
  bool use_noisy_top_k = true;
  bool normalize_top_k = true;
  BalanceLoss balance_loss = BalanceLoss::switch_loss;
  double balance_weight = 0.01;
  double z_loss_weight = 0;
  BalanceCounts balance_counts = BalanceCounts::micro_batch;
  Scoring scoring = Scoring::softmax;
  bool selection_bias = false;
  double bias_rate = 0.001;
  int64_t num_groups = 1;
  int64_t top_groups = 1;
  double capacity_factor = 0;  // 0: no token is dropped
};

}  // namespace conclave
