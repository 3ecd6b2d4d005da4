#pragma once

// Our parameters under the names that transformers and llama.cpp give them.

#include "core/formats/safetensors.h"
#include "core/model/catalogue.h"

namespace conclave {

// A run of one parameter's elements.
struct ParameterRun {
  std::string parameter;
  int64_t start;
  int64_t size;
};

// A tensor in another program's files: its runs, end to end.
struct ForeignTensor {
  StoredTensor stored;
  std::vector<ParameterRun> runs;
  bool needs_fp32 = false;
};

enum class Naming : std::uint8_t {
  hugging_face,  // a tensor for each projection of each expert
  fused,         // Hugging Face's other form, with all experts in two tensors
  dense,         // Hugging Face's Qwen3, whose feed-forward layer stands for expert 0
  gguf,
};

// Everything but the router's noise weights and load shares, which only training uses.
std::vector<ForeignTensor> list_foreign_tensors(const ModelConfig& model, const MoeConfig& moe,
                                                Naming naming);

// Appends the tensor in its stored type, a few megabytes at a time.
void write_tensor(const ForeignTensor& tensor, const TensorSource& weights, OutputFile& file);

// The first setting that keeps the model out of the Qwen3 family, as "key is value", or nothing.
std::string departure_from_qwen3(const ModelConfig& model, const MoeConfig& moe);

}  // namespace conclave
