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

// The options of gpt-oss, OLMoE, Granite and Qwen2-MoE at once.
inline Config windowed_config() {
  Config config = tiny_config(true);
  ModelConfig& model = config.model;
  model.qkv_bias = model.output_bias = model.attention_sinks = true;
  model.qk_norm_scope = NormScope::width;
  model.qkv_clip = 2;
  model.sliding_window = 4;
  model.full_attention_layers = {1};
  model.rope_dim = 6;
  model.attention_scale = 0.2;
  model.embedding_multiplier = 3;
  model.residual_multiplier = 0.7;
  model.logits_divisor = 1.5;
  MoeConfig& moe = config.moe;
  moe.activation = Activation::clamped_swiglu;
  moe.router_bias = moe.expert_bias = moe.shared_gate = true;
  moe.shared_experts = 1;
  moe.shared_dim = 8;
  return config;
}

// DeepSeek-V3's attention and routing scale, with a dense first layer.
inline Config latent_config() {
  Config config = tiny_config(false);
  ModelConfig& model = config.model;
  model.positions = Positions::rope;
  model.head_dim = 10;
  model.rope_dim = 4;
  model.value_dim = 5;
  model.kv_rank = 7;
  model.query_rank = 11;
  model.rope_interleaved = true;
  model.rope = {
      .scaling = RopeScaling::yarn, .factor = 3, .original_context = 4, .mscale_all_dim = 1};
  model.dense_layers = {0};
  model.dense_dim = 19;
  config.moe.routing_scale = 2.5;
  return config;
}

// Qwen3.5's layers, with Gated DeltaNet in the first.
inline Config delta_config() {
  Config config = tiny_config(true);
  ModelConfig& model = config.model;
  model.recurrent = {.delta_layers = {0}, .heads = 6, .key_heads = 2, .key_dim = 5, .value_dim = 7};
  model.zero_centered_norms = model.attention_gate = true;
  model.rope_dim = 4;
  return config;
}

// Nemotron-H's: Mamba-2, experts in a latent space, and attention, each in a block of its own.
inline Config mamba_config() {
  Config config = tiny_config(false);
  ModelConfig& model = config.model;
  model.num_layers = 3;
  model.positions = Positions::none;
  model.recurrent = {.mamba_layers = {0},
                     .key_heads = 2,
                     .key_dim = 5,
                     .taps = 3,
                     .conv_bias = true,
                     .bias = true};
  model.mixer_only_layers = {0, 2};
  model.feed_forward_only_layers = {1};
  config.moe.activation = Activation::relu_squared;
  config.moe.latent_dim = 10;
  config.moe.shared_experts = 1;
  config.moe.expert_bias = true;
  return config;
}

// Gemma 4's.
inline Config many_norms_config() {
  Config config = tiny_config(true);
  ModelConfig& model = config.model;
  model.sliding_window = 4;
  model.full_attention_layers = {1};
  model.full = {
      .head_dim = 12, .kv_heads = 1, .rope_theta = 50, .rope_share = 0.5, .keys_as_values = true};
  model.post_norms = model.layer_scalars = model.value_norm = true;
  model.logit_cap = 1.5;
  MoeConfig& moe = config.moe;
  moe.activation = Activation::geglu;
  moe.shared_experts = 1;
  moe.router_norm = moe.branch_norms = moe.expert_scales = true;
  return config;
}

// Between them, these have every kind of layer.
inline std::vector<Config> tiny_configs() {
  return {tiny_config(false), tiny_config(true), windowed_config(),  latent_config(),
          delta_config(),     mamba_config(),    many_norms_config()};
}

}  // namespace conclave
