#pragma once

// What a model brought with it that training does not use, and that leaves again in its export.
// The tokenizer carries it, since that already goes wherever the model does.

#include "core/tokenizer/tokenizer.h"
#include "core/util/json.h"

namespace conclave {

// Each part has the keys of its file in a Hugging Face folder.
struct Heritage {
  // tokenizer_config.json: special tokens by their text, the chat template, and how to pad.
  nlohmann::json tokenizer = nlohmann::json::object();
  // config.json: the ids of special tokens, and max_position_embeddings.
  nlohmann::json model = nlohmann::json::object();
  // generation_config.json, whole.
  nlohmann::json generation = nlohmann::json::object();

  static Heritage of(const Tokenizer& tokenizer);
  static Heritage parse(const nlohmann::json& fields);
  [[nodiscard]] std::string dump() const;

  // Sets `model` and `generation` from a Hugging Face folder.
  void read_model(const Path& folder);

  // The longest context that the model has had, or zero.
  [[nodiscard]] int64_t context_length() const;

  // The ids that ended its generation, in their order. It may be empty.
  [[nodiscard]] std::vector<int32_t> stop_tokens() const;
};

// A JSON object of settings, which is empty if there is no such file.
nlohmann::json read_settings_file(const Path& file);

// Hugging Face gives one id, a list of them or null. What is no id is left out.
std::vector<int32_t> token_ids(const nlohmann::json& fields, const char* key);

// The token that a special token's text stands for, or -1; and the reverse.
int32_t find_token(const Vocabulary& vocabulary, const nlohmann::json& text);
std::string token_text(const Vocabulary& vocabulary, int32_t id);

// `tokenizer`, and from `parent` whatever heritage it has none of its own for. The context
// length becomes at least `context_length`.
SharedTokenizer inherit(const SharedTokenizer& tokenizer, const Tokenizer& parent,
                        int64_t context_length);

}  // namespace conclave
