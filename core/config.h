#pragma once

// The settings of a run, named as in its YAML file. docs/configuration.md describes each one.
// Defaults that follow from other settings are filled in when the file is loaded.

#include <cstdint>
#include <string>
#include <vector>

#include "core/options.h"
#include "core/router_config.h"

namespace conclave {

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
};

struct MoeConfig : RouterConfig {
  int64_t expert_dim = 2048;
  Activation activation = Activation::gelu;
  int64_t shared_experts = 0;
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
};

struct TrainConfig {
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
};

struct OptimizerConfig {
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
};

struct ParallelConfig {
  int64_t expert = 0;  // 0: auto
  DeviceChoice device = DeviceChoice::automatic;
  Backend backend = Backend::automatic;
  double timeout_seconds = 300;
  bool overlap = true;
  int64_t nccl_sms = 16;  // 0: NCCL and the products each take what they find
  int64_t rebalance_every = 100;
  bool reproducible = false;
};

struct CheckpointConfig {
  int64_t every = 500;
  int64_t keep = 3;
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
};

}  // namespace conclave
