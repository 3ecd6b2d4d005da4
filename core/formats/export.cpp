#include "core/formats/export.h"

#include "core/tokenizer/files/hf_metadata.h"

namespace conclave {

int64_t ExportedModel::context_length() const {
  if (config.model.positions == Positions::learned) return config.model.context_length;
  return std::max(config.model.context_length, HfMetadata::of(tokenizer).context_length());
}

std::vector<int32_t> ExportedModel::stop_tokens() const {
  std::vector<int32_t> ids = HfMetadata::of(tokenizer).stop_tokens();
  std::erase_if(ids, [&](int32_t id) { return id >= config.model.vocab_size; });
  // A model that was imported without a tokenizer has the bytes one, whose ids mean nothing to it.
  const bool has_learnt =
      step > 0 && (!tokenizer.is_bytes() || tokenizer.size() == config.model.vocab_size);
  if ((ids.empty() || has_learnt) && tokenizer.size() <= config.model.vocab_size &&
      std::ranges::count(ids, tokenizer.end_of_text()) == 0) {
    ids.push_back(tokenizer.end_of_text());
  }
  return ids;
}

int32_t ExportedModel::special_token(const std::string& role) const {
  const HfMetadata hf_metadata = HfMetadata::of(tokenizer);
  const std::string key = role + "_token_id";
  std::vector<int32_t> ids = token_ids(hf_metadata.model, key.c_str());
  std::ranges::copy(token_ids(hf_metadata.generation, key.c_str()), std::back_inserter(ids));
  if (const Vocabulary& vocabulary = tokenizer.vocabulary();
      tokenizer.size() <= config.model.vocab_size) {
    ids.push_back(
        find_token(vocabulary, hf_metadata.tokenizer.value(role + "_token", nlohmann::json())));
    if (role == "bos" && !vocabulary.before.empty()) ids.push_back(vocabulary.before[0]);
    ids.push_back(vocabulary.end_of_text);
  }
  std::erase_if(ids, [&](int32_t id) { return id < 0 || id >= config.model.vocab_size; });
  return ids.empty() ? -1 : ids[0];
}

}  // namespace conclave
