#include <algorithm>
#include <ranges>

#include "core/formats/gguf/adapter.h"
#include "core/formats/gguf/architecture.h"
#include "core/formats/gguf/metadata.h"
#include "core/formats/gguf/mixture.h"
#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

std::string padding_after(int64_t size) {
  return std::string(round_up(size, gguf_alignment) - size, '\0');
}

void describe_source(const Provenance& source, GgufMetadata& metadata) {
  for (const auto& [key, value] : source.card) {
    std::string name = "general." + key;
    std::ranges::replace(name, '_', '.');  // license_name is license.name
    metadata.text(name, value);
  }
  if (source.name.empty()) return;
  metadata.whole("general.base_model.count", 1);
  metadata.text("general.base_model.0.name", source.name);
}

GgufMetadata describe(const ExportedModel& exported) {
  const GgufForm& form = exported.family.gguf;
  GgufMetadata metadata;
  metadata.text("general.architecture", std::string(form.architecture));
  metadata.whole("general.file_type", gguf_file_type(exported.type));
  if (is_quantised(exported.type)) metadata.whole("general.quantization_version", 2);
  describe_source(exported.source, metadata);
  metadata.whole("conclave.export_version", export_version);
  metadata.whole("conclave.step", exported.step);
  return metadata;
}

// A tensor with no parameter is RoPE's divisors.
std::vector<ForeignTensor> list_tensors(const ExportedModel& exported, const ModelSpec& spec) {
  const GgufForm& form = exported.family.gguf;
  std::vector<ForeignTensor> tensors = list_foreign_tensors(spec, form.names);
  if (form.needs_head && spec.model.tie_embeddings) {
    ForeignTensor head = tensors[0];
    head.stored.name = "output.weight";
    tensors.push_back(head);
  }
  for (ForeignTensor& tensor : tensors)
    tensor.stored.type = type_in_gguf(tensor, exported.type, exported.config);
  if (const int64_t count = std::ssize(rope_divisors(form.architecture, spec.model)); count > 0) {
    tensors.push_back({{"rope_freqs.weight", {count}}, nullptr});
  }
  return tensors;
}

// llama.cpp sizes its graph by the number of tensors, though each expert that a token visits adds
// two nodes to each layer. The counts are those of Qwen3-MoE in build 9222, with flash
// attention.
int64_t largest_top_k(int64_t layers, int64_t tensors) {
  constexpr std::array<int64_t, 7> table_sizes{1031, 2053, 4099, 8209, 16411, 32771, 65537};
  constexpr int64_t inputs = 7;
  const int64_t capacity = std::max<int64_t>(1024, 8 * tensors);
  // The scheduler's table also holds the weights and each layer's keys and values.
  const int64_t table = *std::ranges::lower_bound(table_sizes, capacity);
  const int64_t nodes = std::min(capacity, table - tensors - 2 * layers) - inputs;
  return (nodes - 7 - 47 * layers) / (2 * layers);
}

void write_whole_file(const ExportedModel& exported, const GgufMetadata& metadata,
                      const std::vector<ForeignTensor>& tensors, const Path& path) {
  std::string header =
      "GGUF" + gguf_bytes(uint32_t{3}) + gguf_bytes(uint64_t{tensors.size()}) + metadata.bytes();
  int64_t offset = 0;
  for (const ForeignTensor& tensor : tensors) {
    const StoredTensor& stored = tensor.stored;
    header += gguf_bytes(stored.name) + gguf_bytes(static_cast<uint32_t>(stored.shape.size()));
    for (const int64_t extent : std::views::reverse(stored.shape)) header += gguf_bytes(extent);
    header += gguf_bytes(gguf_type(stored.type)) + gguf_bytes(offset);
    offset = round_up(offset + stored.bytes(), gguf_alignment);
  }
  OutputFile file(path);
  file.write(header + padding_after(std::ssize(header)));
  for (const ForeignTensor& tensor : tensors) {
    if (tensor.parameter) {
      write_tensor(tensor, exported.weights, file, exported.base);
    } else {
      file.write(
          encode_elements(rope_divisors(exported.family.gguf.architecture, exported.config.model),
                          ElementType::fp32));
    }
    file.write(padding_after(tensor.stored.bytes()));
  }
  file.sync();
}

}  // namespace

std::vector<std::string> write_gguf(const ExportedModel& exported, const Path& path) {
  if (HfMetadata::of(*exported.tokenizer).is_placeholder) {
    reject("GGUF cannot hold this model, because it came with no tokenizer.json. Use --format hf, ",
           "put one in that folder, and export the folder as GGUF");
  }
  if (exported.tokenizer->size() > exported.config.model.vocab_size) {
    reject(
        "GGUF cannot hold this model, because model.vocab_size is smaller than data.tokenizer's ",
        "vocabulary. Use --format hf");
  }
  const ModelSpec spec(exported.config);
  const std::vector<ForeignTensor> tensors = list_tensors(exported, spec);
  GgufMetadata metadata = describe(exported);
  Config config = exported.config;
  config.model.context_length = exported.context_length();
  const GgufForm& form = exported.family.gguf;
  describe_architecture(form.architecture, form.names.is_dense, config, metadata);
  std::vector<std::string> warnings = describe_tokenizer(exported, metadata);
  std::ranges::copy(settings_that_llama_cpp_changes(exported.config), std::back_inserter(warnings));
  const int64_t layers = exported.config.model.num_layers;
  if (const int64_t most = largest_top_k(layers, std::ssize(tensors));
      config.moe.top_k > most && config.model.recurrent.delta_layers.empty() &&
      config.model.recurrent.mamba_layers.empty()) {
    warnings.push_back(concat("moe.top_k is ", exported.config.moe.top_k, ", but with ",
                              plural(layers, "layer"), " llama.cpp has room in its graph for ",
                              most, " at most, and will abort"));
  }
  write_whole_file(exported, metadata, tensors, path);
  return warnings;
}

void write_gguf_adapter(const ExportedModel& exported, const Path& path) {
  const ModelSpec spec(exported.config);
  std::vector<ForeignTensor> tensors = list_gguf_factors(spec, exported.family.gguf.names);
  for (ForeignTensor& tensor : tensors) tensor.stored.type = exported.type;
  GgufMetadata metadata = describe(exported);
  metadata.text("general.type", "adapter");
  metadata.text("adapter.type", "lora");
  metadata.real("adapter.lora.alpha", exported.config.lora.alpha);
  write_whole_file(exported, metadata, tensors, path);
}

}  // namespace conclave
