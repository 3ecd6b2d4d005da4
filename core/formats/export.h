#pragma once

#include "core/formats/families/family.h"
#include "core/tokenizer/tokenizer.h"

namespace conclave {

constexpr int64_t export_version = 1;

// What all formats are written from.
struct ExportedModel {
  const Config& config;
  const Family& family;  // it must hold the model
  const TensorSource& weights;
  const Tokenizer& tokenizer;
  int64_t step;
  ElementType type;

  // With RoPE, this is the longest context of the model and of those that it was trained from.
  [[nodiscard]] int64_t context_length() const;

  // The ids that end generation: those that the model was imported with, and the end-of-text token
  // if it has been trained on that since.
  [[nodiscard]] std::vector<int32_t> stop_tokens() const;

  // The id for "bos" or "pad": the model's, or else its tokenizer's, or else end-of-text; or -1.
  [[nodiscard]] int32_t special_token(const std::string& role) const;
};

// Creates a folder that transformers loads.
void write_hugging_face(const ExportedModel& exported, const Path& folder, int64_t shard_bytes);

// Creates a folder with the model's LoRA adapters, which PEFT loads onto `base`. `revision` may be
// empty.
void write_peft(const ExportedModel& exported, const std::string& base, const std::string& revision,
                const Path& folder);

// A tokenizer that llama.cpp cannot represent is an InputError that names the setting.
// Returns warnings.
std::vector<std::string> write_gguf(const ExportedModel& exported, const Path& path);

}  // namespace conclave
