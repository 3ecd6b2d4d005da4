#pragma once

#include "core/formats/families/family.h"
#include "core/formats/families/foreign_weights.h"
#include "core/formats/hugging_face/provenance.h"
#include "core/formats/hugging_face/wrapper.h"

namespace conclave {

constexpr int64_t export_version = 1;

// What all formats are written from.
struct ExportedModel {
  const Config& config;
  const Family& family;  // it must hold the model
  const TensorSource& weights;
  SharedTokenizer tokenizer;
  int64_t step;
  ElementType type;
  bool is_trained;  // it is not just a published model, written again
  Provenance source;
  WeightTensors untrained;             // the source's, which an export for transformers carries
  const Wrapper* wrapper = nullptr;    // the class that holds it in transformers, if not its own
  const TensorSource* base = nullptr;  // for a quantised type: the weights that it was trained from

  // With RoPE, this is the longest context of the model and of those that it was trained from.
  [[nodiscard]] int64_t context_length() const;

  // The ids that end generation: those that the model was imported with, and if it has been trained
  // since, end-of-text and the end of turn.
  [[nodiscard]] std::vector<int32_t> stop_tokens() const;

  // The token with which the chat template ends an answer, or -1.
  [[nodiscard]] int32_t end_of_turn() const;

  // The id for "bos" or "pad": the model's, or else its tokenizer's, or else end-of-text; or -1.
  [[nodiscard]] int32_t special_token(const std::string& role) const;
};

// Creates a folder that transformers loads.
void write_hugging_face(const ExportedModel& exported, const Path& folder, int64_t shard_bytes);

// Writes the tokenizer and generation_config.json, and returns the token ids for config.json.
Json write_text_settings(const ExportedModel& exported, const Path& folder);

// A tokenizer that llama.cpp cannot represent is an InputError that names the setting.
// Returns warnings.
std::vector<std::string> write_gguf(const ExportedModel& exported, const Path& path);

// Only the model's LoRA adapters, for llama.cpp's --lora.
void write_gguf_adapter(const ExportedModel& exported, const Path& path);

}  // namespace conclave
