#include "core/formats/families/common_names.h"

namespace conclave {

NameRows joined(std::initializer_list<NameRows> tables) {
  NameRows all;
  for (const NameRows& rows : tables) all.insert(all.end(), rows.begin(), rows.end());
  return all;
}

std::vector<TensorNames> hf_moe_forms(const NameRows& others) {
  return {hf_names({others, hf_separate_experts()}), hf_names({others, hf_fused_experts()})};
}

// clang-format off
TensorNames hf_names(std::initializer_list<NameRows> layer, bool is_dense, std::string_view ffn_norm) {
  const NameRows before{
      {"token_embedding",               "", "model.embed_tokens.weight"},
      {"position_embedding",            "", "model.embed_positions.weight"},
      {"layers.{layer}.attention_norm", "", "model.layers.{layer}.input_layernorm.weight"},
      {"layers.{layer}.moe_norm",       "", ffn_norm}};
  const NameRows after{{"final_norm", "", "model.norm.weight"}, {"head", "", "lm_head.weight"}};
  return {joined({before, joined(layer), after}), is_dense};
}

TensorNames gguf_names(std::initializer_list<NameRows> layer, std::string_view ffn_norm) {
  const NameRows before{
      {"token_embedding",               "", "token_embd.weight"},
      {"layers.{layer}.attention_norm", "", "blk.{layer}.attn_norm.weight"},
      {"layers.{layer}.moe_norm",       "", ffn_norm}};
  const NameRows after{{"final_norm", "", "output_norm.weight"}, {"head", "", "output.weight"}};
  return {joined({before, joined(layer), after})};
}

NameRows hf_attention() {
  return {
      {"layers.{layer}.attention.qkv",               "query", "model.layers.{layer}.self_attn.q_proj.weight"},
      {"layers.{layer}.attention.qkv",               "key",   "model.layers.{layer}.self_attn.k_proj.weight"},
      {"layers.{layer}.attention.qkv",               "value", "model.layers.{layer}.self_attn.v_proj.weight"},
      {"layers.{layer}.attention.qkv_bias",          "query", "model.layers.{layer}.self_attn.q_proj.bias"},
      {"layers.{layer}.attention.qkv_bias",          "key",   "model.layers.{layer}.self_attn.k_proj.bias"},
      {"layers.{layer}.attention.qkv_bias",          "value", "model.layers.{layer}.self_attn.v_proj.bias"},
      {"layers.{layer}.attention.query_norm",        "",      "model.layers.{layer}.self_attn.q_norm.weight"},
      {"layers.{layer}.attention.key_norm",          "",      "model.layers.{layer}.self_attn.k_norm.weight"},
      {"layers.{layer}.attention.query",             "",      "model.layers.{layer}.self_attn.q_proj.weight"},
      {"layers.{layer}.attention.query_down",        "",      "model.layers.{layer}.self_attn.q_a_proj.weight"},
      {"layers.{layer}.attention.query_down_bias",   "",      "model.layers.{layer}.self_attn.q_a_proj.bias"},
      {"layers.{layer}.attention.query_latent_norm", "",      "model.layers.{layer}.self_attn.q_a_layernorm.weight"},
      {"layers.{layer}.attention.query_up",          "",      "model.layers.{layer}.self_attn.q_b_proj.weight"},
      {"layers.{layer}.attention.kv_down",           "",      "model.layers.{layer}.self_attn.kv_a_proj_with_mqa.weight"},
      {"layers.{layer}.attention.kv_down_bias",      "",      "model.layers.{layer}.self_attn.kv_a_proj_with_mqa.bias"},
      {"layers.{layer}.attention.kv_latent_norm",    "",      "model.layers.{layer}.self_attn.kv_a_layernorm.weight"},
      {"layers.{layer}.attention.kv_up",             "",      "model.layers.{layer}.self_attn.kv_b_proj.weight"},
      {"layers.{layer}.attention.sinks",             "",      "model.layers.{layer}.self_attn.sinks"},
      {"layers.{layer}.attention.output",            "",      "model.layers.{layer}.self_attn.o_proj.weight"},
      {"layers.{layer}.attention.output_bias",       "",      "model.layers.{layer}.self_attn.o_proj.bias"}};
}

NameRows hf_dense_layer() {
  return {
      {"layers.{layer}.mlp.up",        "gate", "model.layers.{layer}.mlp.gate_proj.weight"},
      {"layers.{layer}.mlp.up",        "up",   "model.layers.{layer}.mlp.up_proj.weight"},
      {"layers.{layer}.mlp.down",      "",     "model.layers.{layer}.mlp.down_proj.weight"},
      {"layers.{layer}.mlp.up_bias",   "gate", "model.layers.{layer}.mlp.gate_proj.bias"},
      {"layers.{layer}.mlp.up_bias",   "up",   "model.layers.{layer}.mlp.up_proj.bias"},
      {"layers.{layer}.mlp.down_bias", "",     "model.layers.{layer}.mlp.down_proj.bias"}};
}

NameRows hf_one_expert() {
  return {
      {"layers.{layer}.moe.experts.up",        "gate", "model.layers.{layer}.mlp.gate_proj.weight"},
      {"layers.{layer}.moe.experts.up",        "up",   "model.layers.{layer}.mlp.up_proj.weight"},
      {"layers.{layer}.moe.experts.down",      "",     "model.layers.{layer}.mlp.down_proj.weight"},
      {"layers.{layer}.moe.experts.up_bias",   "gate", "model.layers.{layer}.mlp.gate_proj.bias"},
      {"layers.{layer}.moe.experts.up_bias",   "up",   "model.layers.{layer}.mlp.up_proj.bias"},
      {"layers.{layer}.moe.experts.down_bias", "",     "model.layers.{layer}.mlp.down_proj.bias"}};
}

NameRows hf_router() {
  return {
      {"layers.{layer}.moe.router",      "scores", "model.layers.{layer}.mlp.gate.weight"},
      {"layers.{layer}.moe.router_bias", "scores", "model.layers.{layer}.mlp.gate.bias"}};
}

NameRows hf_separate_experts() {
  return {
      {"layers.{layer}.moe.experts.up",        "gate", "model.layers.{layer}.mlp.experts.{expert}.gate_proj.weight"},
      {"layers.{layer}.moe.experts.up",        "up",   "model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"},
      {"layers.{layer}.moe.experts.down",      "",     "model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"},
      {"layers.{layer}.moe.experts.up_bias",   "gate", "model.layers.{layer}.mlp.experts.{expert}.gate_proj.bias"},
      {"layers.{layer}.moe.experts.up_bias",   "up",   "model.layers.{layer}.mlp.experts.{expert}.up_proj.bias"},
      {"layers.{layer}.moe.experts.down_bias", "",     "model.layers.{layer}.mlp.experts.{expert}.down_proj.bias"}};
}

NameRows hf_fused_experts() {
  return {
      {"layers.{layer}.moe.experts.up",   "", "model.layers.{layer}.mlp.experts.gate_up_proj"},
      {"layers.{layer}.moe.experts.down", "", "model.layers.{layer}.mlp.experts.down_proj"}};
}

NameRows hf_shared_experts() {
  return {
      {"layers.{layer}.moe.shared.up",        "gate", "model.layers.{layer}.mlp.shared_experts.gate_proj.weight"},
      {"layers.{layer}.moe.shared.up",        "up",   "model.layers.{layer}.mlp.shared_experts.up_proj.weight"},
      {"layers.{layer}.moe.shared.down",      "",     "model.layers.{layer}.mlp.shared_experts.down_proj.weight"},
      {"layers.{layer}.moe.shared.up_bias",   "gate", "model.layers.{layer}.mlp.shared_experts.gate_proj.bias"},
      {"layers.{layer}.moe.shared.up_bias",   "up",   "model.layers.{layer}.mlp.shared_experts.up_proj.bias"},
      {"layers.{layer}.moe.shared.down_bias", "",     "model.layers.{layer}.mlp.shared_experts.down_proj.bias"},
      {"layers.{layer}.moe.shared.gate",      "",     "model.layers.{layer}.mlp.shared_expert_gate.weight"}};
}

NameRows hf_gated_shared_expert() {
  return {
      {"layers.{layer}.moe.shared.up",   "gate", "model.layers.{layer}.mlp.shared_expert.gate_proj.weight"},
      {"layers.{layer}.moe.shared.up",   "up",   "model.layers.{layer}.mlp.shared_expert.up_proj.weight"},
      {"layers.{layer}.moe.shared.down", "",     "model.layers.{layer}.mlp.shared_expert.down_proj.weight"},
      {"layers.{layer}.moe.shared.gate", "",     "model.layers.{layer}.mlp.shared_expert_gate.weight"}};
}

NameRows gguf_attention(Layout queries_and_keys) {
  return {
      {"layers.{layer}.attention.qkv",         "query", "blk.{layer}.attn_q.weight", queries_and_keys},
      {"layers.{layer}.attention.qkv",         "key",   "blk.{layer}.attn_k.weight", queries_and_keys},
      {"layers.{layer}.attention.qkv",         "value", "blk.{layer}.attn_v.weight"},
      {"layers.{layer}.attention.qkv_bias",    "query", "blk.{layer}.attn_q.bias", queries_and_keys},
      {"layers.{layer}.attention.qkv_bias",    "key",   "blk.{layer}.attn_k.bias", queries_and_keys},
      {"layers.{layer}.attention.qkv_bias",    "value", "blk.{layer}.attn_v.bias"},
      {"layers.{layer}.attention.query_norm",  "",      "blk.{layer}.attn_q_norm.weight"},
      {"layers.{layer}.attention.key_norm",    "",      "blk.{layer}.attn_k_norm.weight"},
      {"layers.{layer}.attention.sinks",       "",      "blk.{layer}.attn_sinks.weight"},
      {"layers.{layer}.attention.output",      "",      "blk.{layer}.attn_output.weight"},
      {"layers.{layer}.attention.output_bias", "",      "blk.{layer}.attn_output.bias"}};
}

NameRows gguf_feed_forward() {
  return {
      {"layers.{layer}.moe.router",            "scores", "blk.{layer}.ffn_gate_inp.weight"},
      {"layers.{layer}.moe.router_bias",       "scores", "blk.{layer}.ffn_gate_inp.bias"},
      {"layers.{layer}.moe.selection_bias",    "",       "blk.{layer}.exp_probs_b.bias"},
      {"layers.{layer}.moe.experts.up",        "gate",   "blk.{layer}.ffn_gate_exps.weight"},
      {"layers.{layer}.moe.experts.up",        "up",     "blk.{layer}.ffn_up_exps.weight"},
      {"layers.{layer}.moe.experts.down",      "",       "blk.{layer}.ffn_down_exps.weight"},
      {"layers.{layer}.moe.experts.up_bias",   "gate",   "blk.{layer}.ffn_gate_exps.bias"},
      {"layers.{layer}.moe.experts.up_bias",   "up",     "blk.{layer}.ffn_up_exps.bias"},
      {"layers.{layer}.moe.experts.down_bias", "",       "blk.{layer}.ffn_down_exps.bias"},
      {"layers.{layer}.moe.shared.up",         "gate",   "blk.{layer}.ffn_gate_shexp.weight"},
      {"layers.{layer}.moe.shared.up",         "up",     "blk.{layer}.ffn_up_shexp.weight"},
      {"layers.{layer}.moe.shared.down",       "",       "blk.{layer}.ffn_down_shexp.weight"},
      {"layers.{layer}.moe.shared.gate",       "",       "blk.{layer}.ffn_gate_inp_shexp.weight"},
      {"layers.{layer}.mlp.up",                "gate",   "blk.{layer}.ffn_gate.weight"},
      {"layers.{layer}.mlp.up",                "up",     "blk.{layer}.ffn_up.weight"},
      {"layers.{layer}.mlp.down",              "",       "blk.{layer}.ffn_down.weight"}};
}

NameRows gguf_one_expert() {
  return {
      {"layers.{layer}.moe.experts.up",        "gate", "blk.{layer}.ffn_gate.weight"},
      {"layers.{layer}.moe.experts.up",        "up",   "blk.{layer}.ffn_up.weight"},
      {"layers.{layer}.moe.experts.down",      "",     "blk.{layer}.ffn_down.weight"},
      {"layers.{layer}.moe.experts.up_bias",   "gate", "blk.{layer}.ffn_gate.bias"},
      {"layers.{layer}.moe.experts.up_bias",   "up",   "blk.{layer}.ffn_up.bias"},
      {"layers.{layer}.moe.experts.down_bias", "",     "blk.{layer}.ffn_down.bias"}};
}

NameRows gguf_mamba() {
  return {
      {"layers.{layer}.recurrent.input",      "", "blk.{layer}.ssm_in.weight"},
      {"layers.{layer}.recurrent.conv",       "", "blk.{layer}.ssm_conv1d.weight"},
      {"layers.{layer}.recurrent.conv_bias",  "", "blk.{layer}.ssm_conv1d.bias"},
      {"layers.{layer}.recurrent.decay_bias", "", "blk.{layer}.ssm_dt.bias"},
      {"layers.{layer}.recurrent.log_rate",   "", "blk.{layer}.ssm_a", Layout::column, Coding::negative_exp},
      {"layers.{layer}.recurrent.skip",       "", "blk.{layer}.ssm_d", Layout::column},
      {"layers.{layer}.recurrent.norm",       "", "blk.{layer}.ssm_norm.weight", Layout::norm_groups},
      {"layers.{layer}.recurrent.output",     "", "blk.{layer}.ssm_out.weight"}};
}
// clang-format on

}  // namespace conclave
