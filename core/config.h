#pragma once

// The settings of a run, named as in its YAML file. docs/configuration.md describes each one.
// Defaults that follow from other settings are filled in when the file is loaded.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/elements/element_type.h"
#include "core/options.h"
#include "core/router_config.h"

namespace conclave {

// RoPE's frequencies and magnitude. The keys are model.rope_*, and mean what they do in
// transformers.
struct RopeConfig {
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  int64_t original_context = 4096;
  double low_freq_factor = 1;  // these two are for llama3
  double high_freq_factor = 4;
  double beta_fast = 32;  // the rest is for yarn
  double beta_slow = 1;
  bool truncate = true;
  double attention_factor = 0;  // 0 is "not given", here and in the next two
  double mscale = 0;
  double mscale_all_dim = 0;
};

// How the layers without a window differ from those with one. The keys are model.full_*.
struct FullAttentionConfig {
  int64_t head_dim = 0;  // 0 is "as in the other layers", here and in the next two
  int64_t kv_heads = 0;
  double rope_theta = 0;
  double rope_share = 1;  // of RoPE's pairs: the fastest turn, and the rest stand still
  bool keys_as_values = false;

  bool operator==(const FullAttentionConfig&) const = default;
};

// The layers that have a state in place of attention. The keys are model.delta_layers,
// model.mamba_layers and model.recurrent_*.
struct RecurrentConfig {
  std::vector<int64_t> delta_layers;  // sorted, here and in the next
  std::vector<int64_t> mamba_layers;
  int64_t heads = 0;      // 0: num_heads
  int64_t key_heads = 0;  // 0: as many as `heads`
  int64_t key_dim = 0;    // 0: head_dim, here and in the next
  int64_t value_dim = 0;
  int64_t taps = 4;
  bool conv_bias = false;
  bool bias = false;  // on both projections
};

struct ModelConfig {
  int64_t vocab_size = 50257;
  int64_t context_length = 256;
  int64_t emb_dim = 512;
  int64_t num_layers = 6;
  int64_t num_heads = 8;
  int64_t num_kv_heads = 8;
  int64_t head_dim = 64;
  double dropout = 0.1;
  bool qkv_bias = false;
  Positions positions = Positions::learned;
  double rope_theta = 10000;
  bool qk_norm = false;
  double norm_eps = 1e-6;
  bool tie_embeddings = false;
  std::string family;  // the model_type to export as; empty if there is none

  bool output_bias = false;
  NormScope qk_norm_scope = NormScope::head;
  double qkv_clip = 0;         // 0: none
  double attention_scale = 0;  // 0: 1 / sqrt(head_dim)
  bool attention_sinks = false;
  int64_t sliding_window = 0;                  // 0: none
  std::vector<int64_t> full_attention_layers;  // sorted
  int64_t value_dim = 0;                       // 0: head_dim
  int64_t kv_rank = 0;                         // 0: no latent attention
  int64_t query_rank = 0;
  int64_t rope_dim = 0;  // 0: head_dim
  bool rope_interleaved = false;
  RopeConfig rope;
  RecurrentConfig recurrent;

  std::vector<int64_t> dense_layers;  // sorted
  int64_t dense_dim = 0;              // 0: 4 · emb_dim
  double embedding_multiplier = 1;
  double residual_multiplier = 1;
  double logits_divisor = 1;
  double logit_cap = 0;                     // 0: none
  bool round_embedding_multiplier = false;  // to the compute type
  bool zero_centered_norms = false;
  bool post_norms = false;
  bool layer_scalars = false;
  bool attention_gate = false;
  bool value_norm = false;
  FullAttentionConfig full;
  std::vector<int64_t> mixer_only_layers;  // both are sorted
  std::vector<int64_t> feed_forward_only_layers;

  // Each list of layers, and its key.
  static auto layer_lists(auto& model) {
    return std::array{std::pair{"model.dense_layers", &model.dense_layers},
                      std::pair{"model.full_attention_layers", &model.full_attention_layers},
                      std::pair{"model.delta_layers", &model.recurrent.delta_layers},
                      std::pair{"model.mamba_layers", &model.recurrent.mamba_layers},
                      std::pair{"model.mixer_only_layers", &model.mixer_only_layers},
                      std::pair{"model.feed_forward_only_layers", &model.feed_forward_only_layers}};
  }

  [[nodiscard]] int64_t dense_width() const { return dense_dim > 0 ? dense_dim : 4 * emb_dim; }
  [[nodiscard]] int64_t value_size() const { return value_dim > 0 ? value_dim : head_dim; }
  [[nodiscard]] int64_t rotary_size() const {
    return positions != Positions::rope ? 0 : rope_dim > 0 ? rope_dim : head_dim;
  }
};

struct MoeConfig : RouterConfig {
  int64_t expert_dim = 2048;
  Activation activation = Activation::gelu;
  int64_t shared_experts = 0;
  int64_t shared_dim = 0;  // of each shared expert; 0: expert_dim
  bool shared_gate = false;
  double routing_scale = 1;
  bool router_bias = false;
  bool expert_bias = false;
  int64_t latent_dim = 0;  // 0: the routed experts work on rows of emb_dim
  bool router_norm = false;
  bool branch_norms = false;
  bool expert_scales = false;

  // Of all shared experts together.
  [[nodiscard]] int64_t shared_width() const {
    return shared_experts * (shared_dim > 0 ? shared_dim : expert_dim);
  }
};

// The element type of a token file that has no header and no index to say it.
enum class TokenType : std::uint8_t { automatic, uint16, uint32 };

struct DataConfig {
  std::vector<std::string> train;
  std::vector<double> weights;  // of the entries of `train`; empty: by their sizes
  std::vector<std::string> validation;
  double validation_fraction = 0.1;
  std::string tokenizer = "bytes";
  bool shuffle = true;
  TokenType token_type = TokenType::automatic;
  bool packing = false;
  std::string date;  // today for chat templates, as YYYY-MM-DD; empty: the run's first day
  std::vector<std::string>
      validation_names;              // of the entries of `validation`; empty: it is one set
  std::vector<std::string> choices;  // files of multiple-choice questions
  std::map<std::string, std::string> columns;  // from a field of our rows to the file's name for it
  bool skip_bad_rows = false;
  bool truncate = false;  // a conversation longer than the context is cut, and not left out
  std::vector<std::string> new_tokens;
  std::vector<std::string> answers;  // files of questions whose answers are generated and scored
  RowUse row_use = RowUse::conversations;  // this is no key: it follows train.objective
};

// The format of each matrix that its publisher quantised, by parameter.
using PublishedFormats = std::map<std::string, ElementType>;

struct LoraConfig {
  // With a braced default, GCC 14 frees the list twice when an enclosing initializer throws.
  static std::vector<std::string> every_target() { return {"attention", "experts"}; }

  int64_t rank = 0;  // 0: every weight is trained
  double alpha = 0;
  std::vector<std::string> targets = every_target();  // sorted
  std::vector<int64_t> tokens;  // sorted: those whose rows of the embeddings and head are trained
  // These two also say how a model without adapters is held, when it is not being trained.
  BaseFormat base_format = BaseFormat::automatic;
  std::shared_ptr<const PublishedFormats> published;  // this is no key; it may be null

  [[nodiscard]] bool is_on() const { return rank > 0; }
  [[nodiscard]] float scale() const {
    return is_on() ? static_cast<float>(alpha / static_cast<double>(rank)) : 0;
  }
  [[nodiscard]] bool adapts(LoraTarget target) const {
    const char* name = target == LoraTarget::attention ? "attention" : "experts";
    return is_on() && target != LoraTarget::none &&
           std::ranges::find(targets, name) != targets.end();
  }
};

// Of tokens to experts, in one micro-batch. Rows are numbered in 32 bits, and counted exactly in
// fp32.
constexpr int64_t most_assignments = int64_t{1} << 24;

// A place in objective_names(), which core/model/objectives/objectives.cpp defines.
enum class ObjectiveChoice : std::uint8_t { cross_entropy, dpo, grpo, distill };
std::vector<std::string_view> objective_names();

struct TrainConfig {
  ObjectiveChoice objective = ObjectiveChoice::cross_entropy;
  int64_t steps = 1000;
  int64_t batch_size = 32;
  int64_t micro_batch_size = 4;
  Precision precision = Precision::automatic;
  KernelChoice kernels = KernelChoice::tuned;
  GpuKernels gpu_kernels = GpuKernels::automatic;
  bool recompute = false;
  bool cuda_graph = false;
  std::string init_from;  // empty: random weights
  int64_t log_every = 10;
  int64_t eval_every = 250;
  int64_t eval_tokens = 0;  // 0: the whole validation set
  int64_t stop_after_skips = 5;
  int64_t patience = 0;           // validations in a row that are no better; 0: no early stop
  int64_t generation_batch = 64;  // sequences that a rank continues at once
  // Unless they are 0, either of these decides `steps`.
  double epochs = 0;
  int64_t tokens = 0;
  std::string branch_from;  // a checkpoint that a new run goes on from
  // This is no key. micro_batch_size was unset or auto, so it holds only where no GPU decides.
  bool is_micro_batch_open = false;
};

// With a braced default, GCC 14 frees the list twice when an enclosing initializer throws.
inline std::vector<std::string> default_rewards() { return {"exact"}; }

// How the answers to data.answers are drawn and scored.
struct AnswersConfig {
  std::vector<std::string> reward = default_rewards();
  int64_t max_tokens = 512;
  int64_t samples = 1;
  double temperature = 0;
  double timeout_seconds = 60;  // for each line of any reward program
  int64_t shown = 3;            // answers that a fine-tune keeps for its report
  int64_t longest_prompt = 0;   // this is no key; 0 until data.answers is read
};

struct DpoConfig {
  double beta = 0.1;
};

struct GrpoConfig {
  int64_t samples = 8;
  int64_t max_tokens = 512;
  double temperature = 1;
  double kl_weight = 0;
  std::vector<std::string> reward = default_rewards();
};

struct Config;

struct DistillConfig {
  std::string teacher;
  bool on_policy = false;
  int64_t max_tokens = 512;
  Divergence divergence = Divergence::reverse;
  BaseFormat teacher_format = BaseFormat::automatic;
  std::shared_ptr<const Config> teacher_config;  // this is no key; null until the teacher is opened
};

struct OptimizerConfig {
  OptimizerName name = OptimizerName::adamw;
  double lr = 6e-4;
  double min_lr = 6e-5;
  LrSchedule schedule = LrSchedule::cosine;
  int64_t warmup_steps = 100;
  double decay_fraction = 0.2;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
  double clip_norm = 1.0;
  StatePrecision state_precision = StatePrecision::fp32;
};

struct ParallelConfig {
  int64_t expert = 0;  // 0: auto, here and in the next
  int64_t pipeline = 1;
  int64_t context = 1;
  int64_t spare_experts = -1;  // -1: auto
  bool shard_weights = false;
  DeviceChoice device = DeviceChoice::automatic;
  Backend backend = Backend::automatic;
  double timeout_seconds = 300;
  bool overlap = true;
  int64_t nccl_sms = 16;  // 0: NCCL and the products each take what they find
  int64_t rebalance_every = 100;
  bool reproducible = false;
  int64_t token_block = 0;  // 0: auto
};

struct CheckpointConfig {
  int64_t every = 500;
  double every_minutes = 30;     // 0: never by the clock
  int64_t keep = 3;              // 0: only milestones are saved
  int64_t keep_every = 0;        // 0: none
  std::vector<int64_t> keep_at;  // sorted
  bool keep_best = false;

  // Whether a checkpoint is saved at this step, and never removed.
  [[nodiscard]] bool is_milestone(int64_t step) const {
    return (keep_every > 0 && step % keep_every == 0) || std::ranges::binary_search(keep_at, step);
  }
};

struct Config {
  int64_t seed = 1;
  std::string output;
  ModelConfig model;
  MoeConfig moe;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  ParallelConfig parallel;
  CheckpointConfig checkpoint;
  LoraConfig lora;
  AnswersConfig answers;
  DpoConfig dpo;
  GrpoConfig grpo;
  DistillConfig distill;

  [[nodiscard]] bool trains_by(ObjectiveChoice objective) const {
    return train.objective == objective;
  }
  // Whether a step trains on the model's own completions of its rows.
  [[nodiscard]] bool is_on_policy() const { return data.row_use == RowUse::prompts; }
  [[nodiscard]] int64_t completion_limit() const {
    return trains_by(ObjectiveChoice::grpo) ? grpo.max_tokens : distill.max_tokens;
  }
  // What divides the logits, in training and in the sampling for it.
  [[nodiscard]] float model_temperature() const {
    return trains_by(ObjectiveChoice::grpo) ? static_cast<float>(grpo.temperature) : 1;
  }
  // Whether the loss compares the model with the one that it began as.
  [[nodiscard]] bool uses_reference() const {
    return trains_by(ObjectiveChoice::dpo) ||
           (trains_by(ObjectiveChoice::grpo) && grpo.kl_weight > 0);
  }
  // With adapters the base is that model, and DPO needs only its results.
  [[nodiscard]] bool keeps_reference_model() const {
    return uses_reference() && is_on_policy() && !lora.is_on();
  }
  // A sequence of pairs has room for both sides, and under GRPO each completion is a sequence.
  [[nodiscard]] int64_t sequence_length() const {
    return model.context_length * (data.row_use == RowUse::pairs ? 2 : 1);
  }
  [[nodiscard]] int64_t step_sequences() const {
    return train.batch_size * (trains_by(ObjectiveChoice::grpo) ? grpo.samples : 1);
  }
  // The most tokens in a step, and in a micro-batch.
  [[nodiscard]] int64_t step_tokens() const { return step_sequences() * sequence_length(); }
  [[nodiscard]] int64_t micro_batch_tokens() const {
    return std::min(train.micro_batch_size, step_sequences()) * sequence_length();
  }

  // The size of reproducible mode's blocks of tokens, or 0 outside that mode. Each block costs a
  // pass over the gradients, so there are no more than a long context needs to be shared.
  [[nodiscard]] int64_t token_block(bool on_gpu) const {
    if (!parallel.reproducible) return 0;
    if (parallel.token_block > 0) return parallel.token_block;
    return std::max<int64_t>(on_gpu ? 8192 : 1024, (model.context_length + 15) / 16);
  }
};

}  // namespace conclave
