#pragma once

// A model's settings in the terms of llama.cpp's architectures, as of its build 9222.

#include "core/config.h"

namespace conclave {

class GgufMetadata;

// A setting that the architecture cannot have, as "key is value", or nothing. It covers what a
// family's list of fixed keys cannot say.
std::string setting_that_llama_cpp_lacks(std::string_view architecture, const Config& config);

// Warnings of the settings that llama.cpp takes, but treats in its own way.
std::vector<std::string> settings_that_llama_cpp_changes(const Config& config);

// A dense model's file has no experts.
void describe_architecture(std::string_view architecture, bool is_dense, const Config& config,
                           GgufMetadata& metadata);

// For llama3 scaling, which GGUF stores as a tensor: what each of RoPE's frequencies is divided by.
// It is empty for any other model.
std::vector<float> rope_divisors(const ModelConfig& model);

}  // namespace conclave
