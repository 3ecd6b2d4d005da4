#include "core/formats/gguf/mixture.h"

#include "core/formats/gguf/gguf.h"

namespace conclave {
namespace {

// Errors cost most in the head, the values and the down projections. The last two take more bits in
// the first and last eighths of the layers, and in every third between.
ElementType type_in_q4_k_m(const ForeignTensor& tensor, const Config& config) {
  const std::string& name = tensor.stored.name;
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  if (name == "output.weight" || (name == "token_embd.weight" && config.model.tie_embeddings))
    return ElementType::q6_k;
  const int64_t layer = tensor.parameter->used_in - layer_unit(0);
  const int64_t layers = config.model.num_layers;
  const bool takes_more =
      layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
  return takes_more && (has(".attn_v.") || has(".attn_qkv.") || has(".ffn_down"))
             ? ElementType::q6_k
             : ElementType::q4_k;
}

}  // namespace

ElementType type_in_gguf(const ForeignTensor& tensor, ElementType wanted, const Config& config) {
  const ParameterKind kind = tensor.parameter->kind;
  const bool is_matrix = kind == ParameterKind::matrix || kind == ParameterKind::expert;
  if (!is_matrix || !tensor.stored.name.ends_with(".weight")) return ElementType::fp32;
  if (wanted == ElementType::q4_k) wanted = type_in_q4_k_m(tensor, config);
  if (wanted == ElementType::mxfp4 && kind != ParameterKind::expert) wanted = ElementType::q8_0;
  return type_for_width(wanted, tensor.stored.shape.back());
}

int64_t gguf_file_type(ElementType type) {
  if (type == ElementType::q8_0) return 7;
  if (type == ElementType::q4_k) return 15;
  if (type == ElementType::mxfp4) return 38;
  return type == ElementType::bf16 ? 32 : gguf_type(type);
}

}  // namespace conclave
