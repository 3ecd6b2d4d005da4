#include <ranges>

#include "core/formats/export.h"
#include "core/formats/gguf.h"
#include "core/tokenizer/unicode.h"
#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

template <class Number>
std::string encode(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string encode(const std::string& text) { return encode(uint64_t{text.size()}) + text; }
std::string encode(GgufValue type) { return encode(static_cast<uint32_t>(type)); }

std::string padding_after(int64_t size) {
  return std::string(round_up(size, gguf_alignment) - size, '\0');
}

class Metadata {
 public:
  void whole(const std::string& key, int64_t value) {
    add(key, GgufValue::u32, encode(static_cast<uint32_t>(value)));
  }
  void real(const std::string& key, double value) {
    add(key, GgufValue::f32, encode(static_cast<float>(value)));
  }
  void flag(const std::string& key, bool value) { add(key, GgufValue::boolean, encode(value)); }
  void text(const std::string& key, const std::string& value) {
    add(key, GgufValue::text, encode(value));
  }

  template <class Item>
  void list(const std::string& key, GgufValue type, const std::vector<Item>& items) {
    add(key, GgufValue::list, encode(type) + encode(uint64_t{items.size()}));
    for (const Item& item : items) bytes_ += encode(item);
  }

  [[nodiscard]] std::string bytes() const { return encode(count_) + bytes_; }

 private:
  void add(const std::string& key, GgufValue type, const std::string& value) {
    bytes_ += encode(key) + encode(type) + value;
    ++count_;
  }

  std::string bytes_;
  uint64_t count_ = 0;
};

// llama.cpp knows split patterns by name. Without merges it makes no difference which.
std::string pattern_name(const Tokenizer& tokenizer) {
  const auto with_digits = [](const char* digits) {
    return std::vector{concat(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)", digits,
                              R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)")};
  };
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  if (vocabulary.merges.empty() || vocabulary.patterns == std::vector<std::string>{gpt2_pattern})
    return "gpt-2";
  if (vocabulary.patterns == with_digits("\\p{N}")) return "qwen2";
  if (vocabulary.patterns == with_digits("\\p{N}{1,3}")) return "llama-bpe";
  reject("GGUF cannot hold this model: llama.cpp does not know the split pattern of its ",
         "data.tokenizer. Use --format hf");
}

void describe_tokenizer(const Tokenizer& tokenizer, int64_t vocab_size, Metadata& metadata) {
  enum TokenType : std::uint8_t { normal = 1, control = 3, user_defined = 4, unused = 5 };
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (int64_t id = 0; id < vocab_size; ++id) {
    const bool used = id < tokenizer.size() && !vocabulary.tokens[id].empty();
    tokens.push_back(used ? to_printable(vocabulary.tokens[id]) : concat("[PAD", id, "]"));
    types.push_back(used ? normal : unused);
  }
  std::vector<std::string> merges;
  merges.reserve(vocabulary.merges.size());
  for (const auto& [left, right] : vocabulary.merges)
    merges.push_back(tokens[left] + " " + tokens[right]);
  for (const AddedToken& added : vocabulary.added) {
    tokens[added.id] = vocabulary.tokens[added.id];
    types[added.id] = added.is_special ? control : user_defined;
  }
  metadata.text("tokenizer.ggml.model", "gpt2");
  metadata.text("tokenizer.ggml.pre", pattern_name(tokenizer));
  metadata.list("tokenizer.ggml.tokens", GgufValue::text, tokens);
  metadata.list("tokenizer.ggml.token_type", GgufValue::i32, types);
  metadata.list("tokenizer.ggml.merges", GgufValue::text, merges);
  metadata.whole("tokenizer.ggml.bos_token_id", tokenizer.end_of_text());
  metadata.whole("tokenizer.ggml.eos_token_id", tokenizer.end_of_text());
  metadata.flag("tokenizer.ggml.add_bos_token", false);
}

Metadata describe(const ExportedModel& exported) {
  const ModelConfig& model = exported.model;
  const MoeConfig& moe = exported.moe;
  Metadata metadata;
  metadata.text("general.architecture", "qwen3moe");
  metadata.whole("general.file_type", exported.type == ElementType::fp32 ? 0 : 32);
  metadata.whole("conclave.export_version", export_version);
  metadata.whole("conclave.step", exported.step);
  metadata.whole("qwen3moe.vocab_size", model.vocab_size);
  metadata.whole("qwen3moe.block_count", model.num_layers);
  metadata.whole("qwen3moe.context_length", model.context_length);
  metadata.whole("qwen3moe.embedding_length", model.emb_dim);
  metadata.whole("qwen3moe.feed_forward_length", moe.expert_dim);
  metadata.whole("qwen3moe.expert_feed_forward_length", moe.expert_dim);
  metadata.whole("qwen3moe.expert_count", moe.num_experts);
  metadata.whole("qwen3moe.expert_used_count", moe.top_k);
  metadata.real("qwen3moe.rope.freq_base", model.rope_theta);
  metadata.whole("qwen3moe.attention.head_count", model.num_heads);
  metadata.whole("qwen3moe.attention.head_count_kv", model.num_kv_heads);
  metadata.whole("qwen3moe.attention.key_length", model.head_dim);
  metadata.whole("qwen3moe.attention.value_length", model.head_dim);
  metadata.real("qwen3moe.attention.layer_norm_rms_epsilon", model.norm_eps);
  describe_tokenizer(exported.tokenizer, model.vocab_size, metadata);
  return metadata;
}

void check_representable(const ExportedModel& exported) {
  const MoeConfig& moe = exported.moe;
  std::string fault = departure_from_qwen3(exported.model, moe);
  const auto unless = [&](bool fine, const char* otherwise) {
    if (fault.empty() && !fine) fault = otherwise;
  };
  unless(moe.normalize_top_k || moe.top_k == moe.num_experts, "moe.normalize_top_k is false");
  unless(moe.num_experts <= 512, "moe.num_experts is over 512");
  unless(exported.model.num_layers <= 512, "model.num_layers is over 512");
  unless(exported.tokenizer.size() <= exported.model.vocab_size,
         "model.vocab_size is smaller than data.tokenizer's vocabulary");
  if (fault.empty()) return;
  reject("GGUF cannot hold this model, because ", fault,
         ": llama.cpp's qwen3moe has no such form. ", "Use --format hf");
}

}  // namespace

void write_gguf(const ExportedModel& exported, const Path& path) {
  check_representable(exported);
  std::vector<ForeignTensor> tensors =
      list_foreign_tensors(exported.model, exported.moe, Naming::gguf);
  std::string header =
      "GGUF" + encode(uint32_t{3}) + encode(uint64_t{tensors.size()}) + describe(exported).bytes();
  int64_t offset = 0;
  for (auto& [stored, runs, needs_fp32] : tensors) {
    if (!needs_fp32) stored.type = exported.type;
    header += encode(stored.name) + encode(static_cast<uint32_t>(stored.shape.size()));
    for (const int64_t extent : std::views::reverse(stored.shape)) header += encode(extent);
    header += encode(gguf_type(stored.type)) + encode(offset);
    offset = round_up(offset + stored.bytes(), gguf_alignment);
  }
  OutputFile file(path);
  file.write(header + padding_after(std::ssize(header)));
  for (const ForeignTensor& tensor : tensors) {
    write_tensor(tensor, exported.weights, file);
    file.write(padding_after(tensor.stored.bytes()));
  }
  file.sync();
}

}  // namespace conclave
