#pragma once

#include "core/formats/families/foreign_tensors.h"
#include "core/tokenizer/tokenizer.h"

namespace conclave {

constexpr int64_t export_version = 1;

struct ExportedModel {
  const ModelConfig& model;
  const MoeConfig& moe;
  const TensorSource& weights;
  const Tokenizer& tokenizer;
  int64_t step;
  ElementType type;

  // With RoPE, the longest that the model or a parent of it has had.
  [[nodiscard]] int64_t context_length() const;

  // Those that the model brought, and the end-of-text token if it has been trained on that since.
  [[nodiscard]] std::vector<int32_t> stop_tokens() const;

  // The id for "bos" or "pad": the model's, or else its tokenizer's, or else end-of-text; or -1.
  [[nodiscard]] int32_t special_token(const std::string& role) const;
};

// Creates a folder that transformers loads: a stock Qwen3-MoE, or else one with our modelling file.
void write_hugging_face(const ExportedModel& exported, const Path& folder, int64_t shard_bytes);

// A model that llama.cpp's qwen3moe cannot represent is an InputError that names the setting.
// Returns warnings.
std::vector<std::string> write_gguf(const ExportedModel& exported, const Path& path);

}  // namespace conclave
