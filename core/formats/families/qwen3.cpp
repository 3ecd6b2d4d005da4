// Qwen3-MoE, and the dense Qwen3, which is imported as a model of one expert.

#include "core/formats/families/family.h"

namespace conclave {
namespace {

using nlohmann::json;

void refuse_unsupported(const ConfigFile& file) {
  file.require("attention_bias", false);
  file.require("attention_dropout", 0);
  file.require("use_sliding_window", false);
  file.require("quantization_config", nullptr);
  file.require("decoder_sparse_step", 1);
  file.require("mlp_only_layers", json::array());
  file.require("partial_rotary_factor", 1);
  file.require("hidden_act", "silu");
  for (const json& kind : file.get("layer_types")) {
    if (kind != "full_attention") file.unsupported("layer_types", kind);
  }
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const json rope = file.get(key, json::object());
    if (rope.value("rope_type", rope.value("type", "default")) != "default" ||
        rope.value("partial_rotary_factor", 1.0) != 1) {
      file.unsupported(key, rope);
    }
  }
}

// As in transformers, rope_scaling takes the place of all of rope_parameters.
double read_rope_theta(const ConfigFile& file) {
  const char* key = file.get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  return file.get(key, json::object()).value("rope_theta", file.get("rope_theta", 1e4));
}

// The defaults are those of transformers.
ModelConfig read_model(const ConfigFile& file, bool is_dense) {
  refuse_unsupported(file);
  const int64_t width = file.whole("hidden_size", 1, 1 << 16);
  const int64_t heads = file.whole("num_attention_heads", 1, 1 << 10);
  return {.vocab_size = file.whole("vocab_size", 1, 1 << 24),
          .context_length =
              std::min<int64_t>(file.whole("max_position_embeddings", 1, 1 << 30), 1 << 20),
          .emb_dim = width,
          .num_layers = file.whole("num_hidden_layers", 1, 1 << 10),
          .num_heads = heads,
          .num_kv_heads = file.whole("num_key_value_heads", 1, 1 << 10, heads),
          .head_dim = file.whole("head_dim", 1, 1 << 12, is_dense ? 128 : width / heads),
          .dropout = 0,
          .positions = Positions::rope,
          .rope_theta = read_rope_theta(file),
          .qk_norm = true,
          .norm_eps = file.get("rms_norm_eps", 1e-6),
          .tie_embeddings = file.get("tie_word_embeddings", false)};
}

Config read_moe(const ConfigFile& file) {
  const char* experts =
      file.get("num_local_experts").is_null() ? "num_experts" : "num_local_experts";
  return {.model = read_model(file, /*is_dense=*/false),
          .moe = {{.num_experts = file.whole(experts, 1, 1 << 14),
                   .top_k = file.whole("num_experts_per_tok", 1, 1 << 14),
                   .use_noisy_top_k = false,
                   .normalize_top_k = file.get("norm_topk_prob", false)},
                  file.whole("moe_intermediate_size", 1, 1 << 18),
                  Activation::swiglu}};
}

Config read_dense(const ConfigFile& file) {
  return {.model = read_model(file, /*is_dense=*/true),
          .moe = {{.num_experts = 1, .top_k = 1, .use_noisy_top_k = false},
                  file.whole("intermediate_size", 1, 1 << 18),
                  Activation::swiglu}};
}

// Where transformers 4 and 5 name a setting differently, it is written under both names.
Json write_moe(const Config& config) {
  const ModelConfig& model = config.model;
  const MoeConfig& moe = config.moe;
  return {{"architectures", {"Qwen3MoeForCausalLM"}},
          {"model_type", "qwen3_moe"},
          {"vocab_size", model.vocab_size},
          {"max_position_embeddings", model.context_length},
          {"hidden_size", model.emb_dim},
          {"num_hidden_layers", model.num_layers},
          {"num_attention_heads", model.num_heads},
          {"num_key_value_heads", model.num_kv_heads},
          {"head_dim", model.head_dim},
          {"attention_bias", false},
          {"rope_theta", model.rope_theta},
          {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", model.rope_theta}}},
          {"rms_norm_eps", model.norm_eps},
          {"tie_word_embeddings", model.tie_embeddings},
          {"num_experts", moe.num_experts},
          {"num_local_experts", moe.num_experts},
          {"num_experts_per_tok", moe.top_k},
          {"norm_topk_prob", moe.normalize_top_k},
          {"moe_intermediate_size", moe.expert_dim},
          {"intermediate_size", moe.expert_dim},
          {"hidden_act", "silu"},
          {"decoder_sparse_step", 1},
          {"mlp_only_layers", Json::array()}};
}

// clang-format off
TensorNames with_feed_forward(std::initializer_list<TensorName> feed_forward, bool is_dense = false) {
  std::vector<TensorName> rows{
      {"token_embedding",                     "",      "model.embed_tokens.weight"},
      {"layers.{layer}.attention_norm",       "",      "model.layers.{layer}.input_layernorm.weight"},
      {"layers.{layer}.attention.qkv",        "query", "model.layers.{layer}.self_attn.q_proj.weight"},
      {"layers.{layer}.attention.qkv",        "key",   "model.layers.{layer}.self_attn.k_proj.weight"},
      {"layers.{layer}.attention.qkv",        "value", "model.layers.{layer}.self_attn.v_proj.weight"},
      {"layers.{layer}.attention.query_norm", "",      "model.layers.{layer}.self_attn.q_norm.weight"},
      {"layers.{layer}.attention.key_norm",   "",      "model.layers.{layer}.self_attn.k_norm.weight"},
      {"layers.{layer}.attention.output",     "",      "model.layers.{layer}.self_attn.o_proj.weight"},
      {"layers.{layer}.moe_norm",             "",      "model.layers.{layer}.post_attention_layernorm.weight"}};
  rows.insert(rows.end(), feed_forward);
  rows.insert(rows.end(), {{"final_norm", "", "model.norm.weight"}, {"head", "", "lm_head.weight"}});
  return {rows, is_dense};
}

TensorNames separate_experts() {
  return with_feed_forward({
      {"layers.{layer}.moe.router",       "scores", "model.layers.{layer}.mlp.gate.weight"},
      {"layers.{layer}.moe.experts.up",   "gate",   "model.layers.{layer}.mlp.experts.{expert}.gate_proj.weight"},
      {"layers.{layer}.moe.experts.up",   "up",     "model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"},
      {"layers.{layer}.moe.experts.down", "",       "model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"}});
}

// transformers 5 can also save all of a layer's experts in two tensors.
TensorNames fused_experts() {
  return with_feed_forward({
      {"layers.{layer}.moe.router",       "scores", "model.layers.{layer}.mlp.gate.weight"},
      {"layers.{layer}.moe.experts.up",   "",       "model.layers.{layer}.mlp.experts.gate_up_proj"},
      {"layers.{layer}.moe.experts.down", "",       "model.layers.{layer}.mlp.experts.down_proj"}});
}

TensorNames dense() {
  return with_feed_forward({
      {"layers.{layer}.moe.experts.up",   "gate", "model.layers.{layer}.mlp.gate_proj.weight"},
      {"layers.{layer}.moe.experts.up",   "up",   "model.layers.{layer}.mlp.up_proj.weight"},
      {"layers.{layer}.moe.experts.down", "",     "model.layers.{layer}.mlp.down_proj.weight"}},
      /*is_dense=*/true);
}

TensorNames gguf() {
  return {{
      {"token_embedding",                     "",       "token_embd.weight"},
      {"layers.{layer}.attention_norm",       "",       "blk.{layer}.attn_norm.weight"},
      {"layers.{layer}.attention.qkv",        "query",  "blk.{layer}.attn_q.weight"},
      {"layers.{layer}.attention.qkv",        "key",    "blk.{layer}.attn_k.weight"},
      {"layers.{layer}.attention.qkv",        "value",  "blk.{layer}.attn_v.weight"},
      {"layers.{layer}.attention.query_norm", "",       "blk.{layer}.attn_q_norm.weight"},
      {"layers.{layer}.attention.key_norm",   "",       "blk.{layer}.attn_k_norm.weight"},
      {"layers.{layer}.attention.output",     "",       "blk.{layer}.attn_output.weight"},
      {"layers.{layer}.moe_norm",             "",       "blk.{layer}.ffn_norm.weight"},
      {"layers.{layer}.moe.router",           "scores", "blk.{layer}.ffn_gate_inp.weight"},
      {"layers.{layer}.moe.experts.up",       "gate",   "blk.{layer}.ffn_gate_exps.weight"},
      {"layers.{layer}.moe.experts.up",       "up",     "blk.{layer}.ffn_up_exps.weight"},
      {"layers.{layer}.moe.experts.down",     "",       "blk.{layer}.ffn_down_exps.weight"},
      {"final_norm",                          "",       "output_norm.weight"},
      {"head",                                "",       "output.weight"}}};
}
// clang-format on

}  // namespace

Family qwen3_moe_family() {
  return {.model_type = "qwen3_moe",
          .read_config = read_moe,
          .write_config = write_moe,
          .hugging_face = {separate_experts(), fused_experts()},
          .gguf_architecture = "qwen3moe",
          .gguf = gguf()};
}

Family qwen3_family() {
  return {.model_type = "qwen3", .read_config = read_dense, .hugging_face = {dense()}};
}

}  // namespace conclave
