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

inline bool has_delta_net(std::string_view architecture) {
  return architecture.starts_with("qwen35") || architecture == "qwen3next";
}

// One more than the number of DeltaNet layers before the first that is not one.
int64_t attention_interval(const ModelConfig& model);

// A dense model's file has no experts.
void describe_architecture(std::string_view architecture, bool is_dense, const Config& config,
                           GgufMetadata& metadata);

// What each of RoPE's frequencies is divided by, which GGUF stores as a tensor for llama3 scaling
// and for Gemma's layers without a window. It is empty for any other model.
std::vector<float> rope_divisors(std::string_view architecture, const ModelConfig& model);

}  // namespace conclave
