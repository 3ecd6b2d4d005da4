#pragma once

// The one list of configuration keys. Reading, checking, printing and suggestions all walk it.

#include <string_view>

#include "core/config.h"
#include "core/optim/optimizer.h"
#include "core/util/json.h"

namespace conclave {

constexpr int64_t most_steps = 99'999'999;  // checkpoint names have eight digits

// The ranges that an integer key and a real-valued key may take.
struct Whole {
  int64_t least;
  int64_t most;
  bool may_be_auto = false;

  // What `auto` is stored as.
  [[nodiscard]] int64_t automatic() const { return least > 0 ? 0 : -1; }
};

struct Real {
  double least;
  double most;
  enum class Excludes : std::uint8_t { nothing, least, most } excludes = Excludes::nothing;
};

using Names = std::vector<std::string_view>;  // of an enumeration's values, in order

Names scorings();

// What a key decides.
enum class KeyRole : std::uint8_t {
  execution,            // how the work is done or reported, and no result
  path,                 // which files are used; results follow their contents, and not their names
  training,             // how the run trains. A resume may change it, with a warning
  adapters,             // a run keeps it, but one that starts from that run chooses its own
  training_parameters,  // which parameters the model has, though only training uses them
  inference,            // the function that the trained model computes
};

// Which runs may differ in a key from the model that they start from.
enum class FreeFor : std::uint8_t {
  none,
  new_router,  // one that gives a dense model its router
  new_run,     // all, since the weights serve as they are
};

// A key has its section's role unless it names another. That of `model` and `moe` is inference, so
// a new key there is checked by resumes, imports and exports from the start.
struct Key {
  Key(const char* name, FreeFor free_for = FreeFor::none);
  Key(const char* name, KeyRole role) : name(name), role(role) {}
  operator const char*() const { return name; }

  [[nodiscard]] bool is_of_model() const { return role >= KeyRole::training_parameters; }

  const char* name;
  KeyRole role;
  FreeFor free_for = FreeFor::none;
};

// All keys, in the order of the list below.
const std::vector<Key>& all_keys();

// Fails if there is no such key.
const Key& find_key(std::string_view name);
inline KeyRole role_of(std::string_view key) { return find_key(key).role; }

// Whether the key holds a path, or a list of them. It need not exist.
bool is_path_key(std::string_view key);

// An object from each dotted key to its value, in the order of the list below.
Json values_by_key(const Config& config);

// Calls visit(key, field) or visit(key, field, rule). It may take the key as a Key, or as its name.
template <class AnyConfig, class Visit>
void for_each_field(AnyConfig& c, Visit visit) {
  using enum KeyRole;
  using enum FreeFor;
  constexpr Real fraction{0, 1, Real::Excludes::most};
  constexpr Real weight{0, 1e30};
  constexpr Real positive{0, 1e30, Real::Excludes::least};
  constexpr Whole layer{0, (1 << 10) - 1};
  const Names base_formats{"auto", "bf16", "q8_0", "q4_k", "mxfp4"};
  visit("seed", c.seed, Whole{0, INT64_MAX});
  visit(Key{"output", path}, c.output);

  visit("model.vocab_size", c.model.vocab_size, Whole{2, 1 << 24});
  visit("model.context_length", c.model.context_length, Whole{1, 1 << 20});
  visit("model.emb_dim", c.model.emb_dim, Whole{1, 1 << 16});
  visit("model.num_layers", c.model.num_layers, Whole{1, 1 << 10});
  visit("model.num_heads", c.model.num_heads, Whole{1, 1 << 10});
  visit("model.num_kv_heads", c.model.num_kv_heads, Whole{1, 1 << 10});
  visit("model.head_dim", c.model.head_dim, Whole{1, 1 << 12});
  visit(Key{"model.dropout", training}, c.model.dropout, fraction);
  visit("model.qkv_bias", c.model.qkv_bias);
  visit("model.positions", c.model.positions, Names{"learned", "rope", "none"});
  visit(Key{"model.rope_theta", new_run}, c.model.rope_theta, positive);
  visit("model.qk_norm", c.model.qk_norm);
  visit("model.norm_eps", c.model.norm_eps, positive);
  visit("model.tie_embeddings", c.model.tie_embeddings);
  visit(Key{"model.family", execution}, c.model.family);
  visit("model.output_bias", c.model.output_bias);
  visit("model.qk_norm_scope", c.model.qk_norm_scope, Names{"head", "width"});
  visit("model.qkv_clip", c.model.qkv_clip, weight);
  visit("model.attention_scale", c.model.attention_scale, weight);
  visit("model.attention_sinks", c.model.attention_sinks);
  visit("model.sliding_window", c.model.sliding_window, Whole{0, 1 << 30});
  visit("model.full_attention_layers", c.model.full_attention_layers, layer);
  visit("model.value_dim", c.model.value_dim, Whole{1, 1 << 12, true});
  visit("model.kv_rank", c.model.kv_rank, Whole{0, 1 << 16});
  visit("model.query_rank", c.model.query_rank, Whole{0, 1 << 16});
  visit("model.rope_dim", c.model.rope_dim, Whole{2, 1 << 12, true});
  visit("model.rope_interleaved", c.model.rope_interleaved);
  visit(Key{"model.rope_scaling", new_run}, c.model.rope.scaling,
        Names{"none", "linear", "llama3", "yarn"});
  visit(Key{"model.rope_factor", new_run}, c.model.rope.factor, positive);
  visit(Key{"model.rope_original_context", new_run}, c.model.rope.original_context,
        Whole{1, 1 << 30});
  visit(Key{"model.rope_low_freq_factor", new_run}, c.model.rope.low_freq_factor, positive);
  visit(Key{"model.rope_high_freq_factor", new_run}, c.model.rope.high_freq_factor, positive);
  visit(Key{"model.rope_beta_fast", new_run}, c.model.rope.beta_fast, positive);
  visit(Key{"model.rope_beta_slow", new_run}, c.model.rope.beta_slow, positive);
  visit(Key{"model.rope_truncate", new_run}, c.model.rope.truncate);
  visit(Key{"model.rope_attention_factor", new_run}, c.model.rope.attention_factor, weight);
  visit(Key{"model.rope_mscale", new_run}, c.model.rope.mscale, weight);
  visit(Key{"model.rope_mscale_all_dim", new_run}, c.model.rope.mscale_all_dim, weight);
  visit("model.delta_layers", c.model.recurrent.delta_layers, layer);
  visit("model.mamba_layers", c.model.recurrent.mamba_layers, layer);
  visit("model.recurrent_heads", c.model.recurrent.heads, Whole{1, 1 << 10, true});
  visit("model.recurrent_key_heads", c.model.recurrent.key_heads, Whole{1, 1 << 10, true});
  visit("model.recurrent_key_dim", c.model.recurrent.key_dim, Whole{1, 1 << 12, true});
  visit("model.recurrent_value_dim", c.model.recurrent.value_dim, Whole{1, 1 << 12, true});
  visit("model.recurrent_taps", c.model.recurrent.taps, Whole{2, 1 << 6});
  visit("model.recurrent_conv_bias", c.model.recurrent.conv_bias);
  visit("model.recurrent_bias", c.model.recurrent.bias);
  visit("model.dense_layers", c.model.dense_layers, layer);
  visit("model.dense_dim", c.model.dense_dim, Whole{1, 1 << 18, true});
  visit("model.embedding_multiplier", c.model.embedding_multiplier, positive);
  visit("model.residual_multiplier", c.model.residual_multiplier, positive);
  visit("model.logits_divisor", c.model.logits_divisor, positive);
  visit("model.logit_cap", c.model.logit_cap, weight);
  visit("model.round_embedding_multiplier", c.model.round_embedding_multiplier);
  visit("model.zero_centered_norms", c.model.zero_centered_norms);
  visit("model.post_norms", c.model.post_norms);
  visit("model.layer_scalars", c.model.layer_scalars);
  visit("model.attention_gate", c.model.attention_gate);
  visit("model.value_norm", c.model.value_norm);
  visit("model.full_head_dim", c.model.full.head_dim, Whole{1, 1 << 12, true});
  visit("model.full_kv_heads", c.model.full.kv_heads, Whole{1, 1 << 10, true});
  visit(Key{"model.full_rope_theta", new_run}, c.model.full.rope_theta, weight);
  visit("model.full_rope_share", c.model.full.rope_share, Real{0, 1});
  visit("model.full_keys_as_values", c.model.full.keys_as_values);
  visit("model.mixer_only_layers", c.model.mixer_only_layers, layer);
  visit("model.feed_forward_only_layers", c.model.feed_forward_only_layers, layer);

  visit(Key{"moe.num_experts", new_router}, c.moe.num_experts, Whole{1, 1 << 14});
  visit(Key{"moe.top_k", new_run}, c.moe.top_k, Whole{1, 1 << 14});
  visit(Key{"moe.use_noisy_top_k", training_parameters}, c.moe.use_noisy_top_k);
  visit("moe.expert_dim", c.moe.expert_dim, Whole{1, 1 << 18});
  visit("moe.activation", c.moe.activation,
        Names{"gelu", "relu", "swiglu", "clamped_swiglu", "relu_squared", "geglu"});
  visit(Key{"moe.normalize_top_k", new_run}, c.moe.normalize_top_k);
  visit(Key{"moe.balance_loss", training}, c.moe.balance_loss,
        Names{"switch", "importance_load", "none"});
  visit(Key{"moe.balance_weight", training}, c.moe.balance_weight, weight);
  visit(Key{"moe.z_loss_weight", training}, c.moe.z_loss_weight, weight);
  visit(Key{"moe.balance_counts", training_parameters}, c.moe.balance_counts,
        Names{"micro_batch", "previous_step"});
  visit(Key{"moe.scoring", new_router}, c.moe.scoring, scorings());
  visit(Key{"moe.selection_bias", new_router}, c.moe.selection_bias);
  visit(Key{"moe.bias_rate", training}, c.moe.bias_rate, Real{0, 1});
  visit(Key{"moe.num_groups", new_router}, c.moe.num_groups, Whole{1, 1 << 14});
  visit(Key{"moe.top_groups", new_run}, c.moe.top_groups, Whole{1, 1 << 14});
  visit("moe.shared_experts", c.moe.shared_experts, Whole{0, 1 << 8});
  visit(Key{"moe.capacity_factor", training}, c.moe.capacity_factor, Real{0, 1e6});
  visit("moe.shared_dim", c.moe.shared_dim, Whole{1, 1 << 18, true});
  visit("moe.shared_gate", c.moe.shared_gate);
  visit("moe.routing_scale", c.moe.routing_scale, positive);
  visit(Key{"moe.router_bias", new_router}, c.moe.router_bias);
  visit("moe.expert_bias", c.moe.expert_bias);
  visit("moe.latent_dim", c.moe.latent_dim, Whole{0, 1 << 16});
  visit(Key{"moe.router_norm", new_router}, c.moe.router_norm);
  visit("moe.branch_norms", c.moe.branch_norms);
  visit(Key{"moe.expert_scales", new_router}, c.moe.expert_scales);

  visit(Key{"data.train", path}, c.data.train);
  visit("data.weights", c.data.weights, positive);
  visit(Key{"data.validation", path}, c.data.validation);
  visit(Key{"data.validation_names", execution}, c.data.validation_names);
  visit(Key{"data.choices", path}, c.data.choices);
  visit(Key{"data.answers", path}, c.data.answers);
  visit("data.validation_fraction", c.data.validation_fraction, fraction);
  visit(Key{"data.tokenizer", path}, c.data.tokenizer);
  visit("data.shuffle", c.data.shuffle);
  visit(Key{"data.token_type", execution}, c.data.token_type, Names{"auto", "uint16", "uint32"});
  visit("data.packing", c.data.packing);
  visit("data.date", c.data.date);
  visit("data.columns", c.data.columns);
  visit("data.skip_bad_rows", c.data.skip_bad_rows);
  visit("data.truncate", c.data.truncate);
  visit("data.new_tokens", c.data.new_tokens);

  visit("lora.rank", c.lora.rank, Whole{0, 1 << 12});
  visit("lora.alpha", c.lora.alpha, weight);
  visit("lora.targets", c.lora.targets);
  visit("lora.tokens", c.lora.tokens, Whole{0, (1 << 24) - 1});
  visit("lora.base_format", c.lora.base_format, base_formats);

  visit("train.objective", c.train.objective, objective_names());
  visit("train.steps", c.train.steps, Whole{1, most_steps});
  visit("train.epochs", c.train.epochs, Real{0, 1e8});
  visit("train.tokens", c.train.tokens, Whole{0, int64_t{1} << 56});
  visit("train.batch_size", c.train.batch_size, Whole{1, 1 << 24});
  visit("train.micro_batch_size", c.train.micro_batch_size, Whole{1, 1 << 24, true});
  visit("train.precision", c.train.precision, Names{"auto", "fp32", "bf16"});
  visit(Key{"train.kernels", execution}, c.train.kernels, Names{"tuned", "reference"});
  visit(Key{"train.gpu_kernels", execution}, c.train.gpu_kernels,
        Names{"auto", "cutlass", "library"});
  visit(Key{"train.recompute", execution}, c.train.recompute);
  visit(Key{"train.cuda_graph", execution}, c.train.cuda_graph);
  visit(Key{"train.init_from", path}, c.train.init_from);
  visit(Key{"train.branch_from", path}, c.train.branch_from);
  visit(Key{"train.log_every", execution}, c.train.log_every, Whole{1, INT64_MAX});
  visit(Key{"train.eval_every", execution}, c.train.eval_every, Whole{0, INT64_MAX});
  visit("train.eval_tokens", c.train.eval_tokens, Whole{0, INT64_MAX});
  visit(Key{"train.stop_after_skips", execution}, c.train.stop_after_skips, Whole{1, INT64_MAX});

  visit(Key{"train.patience", execution}, c.train.patience, Whole{0, INT64_MAX});
  visit(Key{"train.generation_batch", execution}, c.train.generation_batch, Whole{1, 1 << 16});

  visit("optimizer.name", c.optimizer.name, optimizer_names());
  visit("optimizer.lr", c.optimizer.lr, weight);
  visit("optimizer.min_lr", c.optimizer.min_lr, weight);
  visit("optimizer.schedule", c.optimizer.schedule, Names{"cosine", "wsd", "constant"});
  visit("optimizer.warmup_steps", c.optimizer.warmup_steps, Whole{0, most_steps});
  visit("optimizer.decay_fraction", c.optimizer.decay_fraction, Real{0, 1, Real::Excludes::least});
  visit("optimizer.beta1", c.optimizer.beta1, fraction);
  visit("optimizer.beta2", c.optimizer.beta2, fraction);
  visit("optimizer.eps", c.optimizer.eps, Real{1e-30, 1e30});
  visit("optimizer.weight_decay", c.optimizer.weight_decay, weight);
  visit("optimizer.clip_norm", c.optimizer.clip_norm, weight);
  visit("optimizer.state_precision", c.optimizer.state_precision, Names{"fp32", "bf16"});

  visit("parallel.expert", c.parallel.expert, Whole{1, 1 << 20, true});
  visit("parallel.pipeline", c.parallel.pipeline, Whole{1, 1 << 10, true});
  visit("parallel.context", c.parallel.context, Whole{1, 1 << 10, true});
  visit("parallel.spare_experts", c.parallel.spare_experts, Whole{0, 1 << 8, true});
  visit("parallel.shard_weights", c.parallel.shard_weights);
  visit("parallel.device", c.parallel.device, Names{"auto", "cpu", "cuda"});
  visit("parallel.backend", c.parallel.backend, Names{"auto", "mpi", "nccl"});
  visit("parallel.timeout_seconds", c.parallel.timeout_seconds, positive);
  visit("parallel.overlap", c.parallel.overlap);
  visit("parallel.nccl_sms", c.parallel.nccl_sms, Whole{0, 32});
  visit("parallel.rebalance_every", c.parallel.rebalance_every, Whole{0, INT64_MAX});
  visit(Key{"parallel.reproducible", training}, c.parallel.reproducible);
  visit(Key{"parallel.token_block", training}, c.parallel.token_block, Whole{1, 1 << 24, true});

  visit("checkpoint.every", c.checkpoint.every, Whole{0, INT64_MAX});
  visit("checkpoint.every_minutes", c.checkpoint.every_minutes, Real{0, 1e6});
  visit("checkpoint.keep", c.checkpoint.keep, Whole{0, INT64_MAX});
  visit("checkpoint.keep_every", c.checkpoint.keep_every, Whole{0, INT64_MAX});
  visit("checkpoint.keep_at", c.checkpoint.keep_at, Whole{1, most_steps});
  visit("checkpoint.keep_best", c.checkpoint.keep_best);

  visit("answers.reward", c.answers.reward);
  visit("answers.max_tokens", c.answers.max_tokens, Whole{1, 1 << 20});
  visit("answers.samples", c.answers.samples, Whole{1, 1 << 16});
  visit("answers.temperature", c.answers.temperature, weight);
  visit(Key{"answers.timeout_seconds", execution}, c.answers.timeout_seconds, Real{0.01, 1e6});
  visit(Key{"answers.shown", execution}, c.answers.shown, Whole{0, 64});

  visit("dpo.beta", c.dpo.beta, positive);

  visit("grpo.samples", c.grpo.samples, Whole{2, 1 << 12});
  visit("grpo.max_tokens", c.grpo.max_tokens, Whole{1, 1 << 20});
  visit("grpo.temperature", c.grpo.temperature, Real{0.01, 100});
  visit("grpo.kl_weight", c.grpo.kl_weight, weight);
  visit("grpo.reward", c.grpo.reward);

  visit(Key{"distill.teacher", path}, c.distill.teacher);
  visit("distill.teacher_format", c.distill.teacher_format, base_formats);
  visit("distill.on_policy", c.distill.on_policy);
  visit("distill.max_tokens", c.distill.max_tokens, Whole{1, 1 << 20});
  visit("distill.divergence", c.distill.divergence, Names{"reverse", "forward"});
}

}  // namespace conclave
