#pragma once

// LoRA adapters as llama.cpp's --lora reads them. A tensor NAME has its factors in NAME.lora_a,
// [any experts, rank, in], and NAME.lora_b, [any experts, out, rank].

#include "core/formats/families/foreign_weights.h"

namespace conclave {

// `spec` has the adapters. One that llama.cpp would not apply is an InputError that names the key.
std::vector<ForeignTensor> list_gguf_factors(const ModelSpec& spec, const TensorNames& names);

// What the file's adapters add to each tensor of a model without them, as that model's weights.
ForeignWeights read_gguf_changes(const Path& path, const ModelSpec& plain, const TensorNames& names,
                                 float scale);

}  // namespace conclave
