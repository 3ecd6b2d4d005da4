#include <algorithm>
#include <ranges>

#include "core/formats/gguf/metadata.h"
#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

std::string padding_after(int64_t size) {
  return std::string(round_up(size, gguf_alignment) - size, '\0');
}

GgufMetadata describe(const ExportedModel& exported, const std::string& architecture) {
  const std::string prefix = architecture + ".";
  const ModelConfig& model = exported.config.model;
  const MoeConfig& moe = exported.config.moe;
  GgufMetadata metadata;
  metadata.text("general.architecture", architecture);
  metadata.whole("general.file_type", exported.type == ElementType::fp32 ? 0 : 32);
  metadata.whole("conclave.export_version", export_version);
  metadata.whole("conclave.step", exported.step);
  metadata.whole(prefix + "vocab_size", model.vocab_size);
  metadata.whole(prefix + "block_count", model.num_layers);
  metadata.whole(prefix + "context_length", exported.context_length());
  metadata.whole(prefix + "embedding_length", model.emb_dim);
  metadata.whole(prefix + "feed_forward_length", moe.expert_dim);
  metadata.whole(prefix + "expert_feed_forward_length", moe.expert_dim);
  metadata.whole(prefix + "expert_count", moe.num_experts);
  metadata.whole(prefix + "expert_used_count", moe.top_k);
  metadata.real(prefix + "rope.freq_base", model.rope_theta);
  metadata.whole(prefix + "attention.head_count", model.num_heads);
  metadata.whole(prefix + "attention.head_count_kv", model.num_kv_heads);
  metadata.whole(prefix + "attention.key_length", model.head_dim);
  metadata.whole(prefix + "attention.value_length", model.head_dim);
  metadata.real(prefix + "attention.layer_norm_rms_epsilon", model.norm_eps);
  return metadata;
}

// These limits are llama.cpp's own: the family's class in transformers has none of them.
void check_limits(const ExportedModel& exported, const std::string& architecture) {
  const MoeConfig& moe = exported.config.moe;
  std::string fault;
  const auto unless = [&](bool fine, const char* otherwise) {
    if (fault.empty() && !fine) fault = otherwise;
  };
  unless(moe.normalize_top_k || moe.top_k == moe.num_experts, "moe.normalize_top_k is false");
  unless(moe.num_experts <= 512, "moe.num_experts is over 512");
  unless(exported.config.model.num_layers <= 512, "model.num_layers is over 512");
  unless(exported.tokenizer.size() <= exported.config.model.vocab_size,
         "model.vocab_size is smaller than data.tokenizer's vocabulary");
  if (fault.empty()) return;
  reject("GGUF cannot hold this model, because ", fault, ": llama.cpp's ", architecture,
         " has no such form. Use --format hf");
}

// llama.cpp sizes its graph by the number of tensors, though each expert that a token visits adds
// two nodes to each layer. The counts are those of build 9222 with flash attention.
int64_t largest_top_k(int64_t layers, int64_t tensors) {
  constexpr std::array<int64_t, 7> table_sizes{1031, 2053, 4099, 8209, 16411, 32771, 65537};
  constexpr int64_t inputs = 7;
  const int64_t capacity = std::max<int64_t>(1024, 8 * tensors);
  // The scheduler's table also holds the weights and each layer's keys and values.
  const int64_t table = *std::ranges::lower_bound(table_sizes, capacity);
  const int64_t nodes = std::min(capacity, table - tensors - 2 * layers) - inputs;
  return (nodes - 7 - 47 * layers) / (2 * layers);
}

}  // namespace

std::vector<std::string> write_gguf(const ExportedModel& exported, const Path& path) {
  const Family& family = family_for(exported.config, ExportFormat::gguf);
  const std::string architecture(family.gguf_architecture);
  check_limits(exported, architecture);
  const ModelSpec spec(exported.config);
  std::vector<ForeignTensor> tensors = list_foreign_tensors(spec, family.gguf);
  GgufMetadata metadata = describe(exported, architecture);
  std::vector<std::string> warnings = describe_tokenizer(exported, metadata);
  const int64_t layers = exported.config.model.num_layers;
  if (const int64_t most = largest_top_k(layers, std::ssize(tensors));
      exported.config.moe.top_k > most) {
    warnings.push_back(concat("moe.top_k is ", exported.config.moe.top_k, ", but with ",
                              plural(layers, "layer"), " llama.cpp has room in its graph for ",
                              most, " at most, and will abort"));
  }
  std::string header =
      "GGUF" + gguf_bytes(uint32_t{3}) + gguf_bytes(uint64_t{tensors.size()}) + metadata.bytes();
  int64_t offset = 0;
  for (auto& [stored, parameter, runs] : tensors) {
    const ParameterKind kind = parameter->kind;  // routers and vectors stay in fp32
    if (kind == ParameterKind::matrix || kind == ParameterKind::expert) stored.type = exported.type;
    header += gguf_bytes(stored.name) + gguf_bytes(static_cast<uint32_t>(stored.shape.size()));
    for (const int64_t extent : std::views::reverse(stored.shape)) header += gguf_bytes(extent);
    header += gguf_bytes(gguf_type(stored.type)) + gguf_bytes(offset);
    offset = round_up(offset + stored.bytes(), gguf_alignment);
  }
  OutputFile file(path);
  file.write(header + padding_after(std::ssize(header)));
  for (const ForeignTensor& tensor : tensors) {
    write_tensor(tensor, exported.weights, file);
    file.write(padding_after(tensor.stored.bytes()));
  }
  file.sync();
  return warnings;
}

}  // namespace conclave
