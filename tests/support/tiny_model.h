#pragma once

#include "core/config.h"

namespace conclave {

// Noise, dropout and both router losses are on, and no size is a multiple of another.
inline Config tiny_config(bool qwen3) {
  Config config;
  config.model = {.vocab_size = 67,
                  .context_length = 9,
                  .emb_dim = 24,
                  .num_layers = 2,
                  .num_heads = 4,
                  .num_kv_heads = qwen3 ? 2 : 4,
                  .head_dim = qwen3 ? 8 : 6,
                  .qkv_bias = !qwen3,
                  .positions = qwen3 ? Positions::rope : Positions::learned,
                  .qk_norm = qwen3,
                  .tie_embeddings = qwen3};
  config.moe = {{.num_experts = 5,
                 .balance_loss = qwen3 ? BalanceLoss::switch_loss : BalanceLoss::importance_load,
                 .balance_weight = 0.1,
                 .z_loss_weight = 0.01},
                qwen3 ? 16 : 13,
                qwen3 ? Activation::swiglu : Activation::gelu};
  config.train = {
      .steps = 12, .batch_size = 9, .micro_batch_size = 2, .precision = Precision::fp32};
  config.optimizer = {.lr = 3e-3, .warmup_steps = 2};
  return config;
}

// The Qwen3 one, with all the other routing options on.
inline Config steered_config() {
  Config config = tiny_config(true);
  config.moe.num_experts = 6;
  config.moe.balance_counts = BalanceCounts::previous_step;
  config.moe.scoring = Scoring::sigmoid;
  config.moe.selection_bias = true;
  config.moe.bias_rate = 0.03;
  config.moe.num_groups = 3;
  config.moe.top_groups = 2;
  config.moe.shared_experts = 1;
  config.moe.capacity_factor = 0.7;
  return config;
}

}  // namespace conclave
