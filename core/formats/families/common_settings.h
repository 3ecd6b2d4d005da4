#pragma once

// The fields of config.json that most families have in common, in both directions.

#include <functional>

#include "core/config.h"
#include "core/formats/families/config_file.h"

namespace conclave {

// What a family's class in transformers takes for a field that is left out.
struct FamilyDefaults {
  double rope_theta = 1e4;
  double norm_eps = 1e-6;
  int64_t head_dim = 0;     // 0: the width over the heads
  int64_t kv_heads = 0;     // 0: as many as heads
  double rotary_share = 0;  // of a head; 0 if RoPE always turns all of it
};

// The transformer's shape, with RoPE and its scaling, and one SwiGLU expert of no width.
Config read_common(const ConfigFile& file, const FamilyDefaults& defaults);
// Where transformers 4 and 5 name a setting differently, it is written under both names.
Json write_common(const Config& config, const char* model_type, const char* class_name);

// The numbers of experts and their width. `count_key` may also be spelt num_local_experts.
void read_experts(const ConfigFile& file, const char* count_key, const char* width_key,
                  MoeConfig& moe);
Json write_experts(const MoeConfig& moe, const char* count_key, const char* width_key);

// attention_bias, where it covers the output projection too.
void read_attention_bias(const ConfigFile& file, bool otherwise, ModelConfig& model);
inline bool has_attention_bias(const ModelConfig& model) {
  return model.qkv_bias && model.output_bias;
}

// Gives the layers a window if layer_types says so, or without that if `slides` does.
void read_windows(const ConfigFile& file, int64_t window,
                  const std::function<bool(int64_t layer)>& slides, ModelConfig& model);
Json write_layer_types(const ModelConfig& model);

// Qwen's sliding_window, which counts only with use_sliding_window. 0 stands for none.
int64_t read_qwen_window(const ConfigFile& file);
Json write_qwen_window(const ModelConfig& model);

// Qwen's mlp_only_layers and decoder_sparse_step.
void read_qwen_dense_layers(const ConfigFile& file, ModelConfig& model);
Json write_qwen_dense_layers(const Config& config);

// DeepSeek-V3's router, shared experts and leading dense layers, which GLM-4.5 has too. `usual` has
// the family's defaults.
void read_deepseek_moe(const ConfigFile& file, const Json& usual, Config& config);
Json write_deepseek_moe(const Config& config);

// partial_rotary_factor, in both of its places.
Json with_rotary_share(Json fields, const ModelConfig& model);

// Granite's four multipliers.
void read_multipliers(const ConfigFile& file, ModelConfig& model);
Json write_multipliers(const ModelConfig& model);

// The layers that a list of layer types calls recurrent, in either version's spelling.
std::vector<int64_t> read_recurrent_layers(const ConfigFile& file, const char* key, int64_t layers);
Json write_recurrent_layers(const std::vector<int64_t>& recurrent, int64_t layers,
                            const char* recurrent_name, const char* attention_name);

// Refuses bounds on Mamba's Δ.
void expect_unbounded_steps(const ConfigFile& file);

// All the fields of some objects, with later ones taking precedence.
Json merged(std::initializer_list<Json> objects);

}  // namespace conclave
