#pragma once

// Which of a repository's files make up a model.

#include <array>

#include "core/formats/peft/settings.h"
#include "launch/hub/hub_cache.h"

namespace conclave {

inline constexpr const char* hub_config_file = "config.json";
inline constexpr const char* hub_weights_file = "model.safetensors";
inline constexpr const char* hub_index_file = "model.safetensors.index.json";
inline constexpr const char* hub_template_file = "chat_template.jinja";
inline constexpr const char* hub_templates_folder = "additional_chat_templates";

// A model may lack any of these. Those that first_missing_file looks for are fetched last, so that
// an interrupted download does not pass for a whole one.
inline constexpr std::array hub_optional_files{"generation_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               hub_template_file,
                                               "chat_template.json",
                                               "preprocessor_config.json",
                                               "processor_config.json",
                                               "video_preprocessor_config.json",
                                               "tiktoken.model",
                                               "tokenizer.model",
                                               "merges.txt",
                                               "vocab.json",
                                               "tokenizer.json",
                                               "tokenizer_config.json"};

// Those of them that change how a tokenizer.json is used. Only a model reads the first.
inline constexpr std::array hub_settings_files{"generation_config.json", "special_tokens_map.json",
                                               "added_tokens.json", hub_template_file,
                                               "tokenizer_config.json"};

// Only an export needs these. The card names the licence.
inline constexpr std::array hub_licence_files{"README.md",     "LICENSE",       "LICENSE.txt",
                                              "LICENSE.md",    "LICENSE-MODEL", "NOTICE",
                                              "USE_POLICY.md", "USAGE_POLICY"};

// The file that says what a snapshot is: config.json, or adapter_config.json for an adapter alone.
const char* main_file(const Path& snapshot);

// Whether a file in hub_templates_folder is a chat template that can be fetched.
bool is_template_name(const std::string& name);

// The shards that a snapshot's index names.
std::vector<std::string> shard_names(const Path& snapshot);

// The first file that the cache would need to serve this commit, or an empty string if it is whole.
// Hugging Face's tools fetch only the files they need, so most optional files may be missing.
std::string first_missing_file(const HubCache& cache, const std::string& commit, bool with_weights);

// The model's files in a whole snapshot, in the order in which they are fetched.
std::vector<std::string> model_files(const Path& snapshot, bool with_weights);

}  // namespace conclave
