#pragma once

#include <optional>

#include "core/config.h"
#include "core/data/sequences.h"

namespace conclave {

// The files that the `data` section names, split into their two uses.
struct Datasets {
  explicit Datasets(const DataConfig& config);

  // The tokenizer's size if there is only text; otherwise the data does not say.
  [[nodiscard]] std::optional<int64_t> implied_vocab_size() const;

  // These refuse data that is too short, or has ids past the vocabulary.
  [[nodiscard]] Sequences training_sequences(const Config& config) const;
  [[nodiscard]] std::optional<Sequences> validation_sequences(const Config& config) const;

  Corpus training;
  std::optional<Corpus> validation;
};

// Warns of the files that it leaves out. `key` names the setting or option, for messages.
Corpus open_corpus(const std::vector<std::string>& paths, const std::string& key);

// In order, for evaluation.
Sequences evaluation_sequences(const Corpus& corpus, const ModelConfig& model,
                               const std::string& key);

}  // namespace conclave
