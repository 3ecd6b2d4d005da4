#pragma once

#include "core/formats/foreign_tensors.h"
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
};

// Creates a folder that transformers loads: a stock Qwen3-MoE, or else one with our modelling file.
void write_hugging_face(const ExportedModel& exported, const Path& folder, int64_t shard_bytes);

// A model that llama.cpp's qwen3moe cannot represent is an InputError that names the setting.
void write_gguf(const ExportedModel& exported, const Path& path);

}  // namespace conclave
