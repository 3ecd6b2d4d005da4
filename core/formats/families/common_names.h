#pragma once

// The tensor names that most families have in common. A row whose parameter the model lacks is
// skipped, so one table serves models with and without an option.

#include "core/formats/families/foreign_tensors.h"

namespace conclave {

using NameRows = std::vector<TensorName>;

// A whole model's table, from tables for one layer's attention and feed-forward part. `ffn_norm` is
// the name of the norm before the second.
TensorNames hf_names(
    std::initializer_list<NameRows> layer, bool is_dense = false,
    std::string_view ffn_norm = "model.layers.{layer}.post_attention_layernorm.weight");
TensorNames gguf_names(std::initializer_list<NameRows> layer,
                       std::string_view ffn_norm = "blk.{layer}.ffn_norm.weight");

NameRows hf_attention();  // grouped-query or latent
NameRows hf_dense_layer();
NameRows hf_one_expert();  // a dense model's feed-forward layer, as our expert 0
NameRows hf_router();
NameRows hf_separate_experts();
NameRows
hf_fused_experts();  // transformers 5 can also save all of a layer's experts in two tensors
NameRows hf_shared_experts();
NameRows hf_gated_shared_expert();  // Qwen's

// Both forms of the experts, each after these tables.
std::vector<TensorNames> hf_moe_forms(const NameRows& others);

// `queries_and_keys` is Layout::paired_in_heads where llama.cpp's RoPE pairs neighbours.
NameRows gguf_attention(Layout queries_and_keys = Layout::plain);
NameRows gguf_feed_forward();  // experts, shared experts and dense layers
NameRows gguf_one_expert();
NameRows gguf_mamba();

NameRows joined(std::initializer_list<NameRows> tables);

}  // namespace conclave
