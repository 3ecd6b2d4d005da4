#pragma once

#include <optional>

#include "core/config.h"
#include "core/data/tokens/data_record.h"
#include "core/data/tokens/sequences.h"
#include "core/tokenizer/tokenizer.h"
#include "launch/job/job.h"

namespace conclave {

// The files that the `data` section names, as tokens, split into their two uses.
class Datasets {
 public:
  // Collective. Refuses shards that another tokenizer made. `validation_key` is for messages.
  Datasets(const Job& job, const DataConfig& config, SharedTokenizer tokenizer,
           std::string validation_key = "data.validation");

  // The tokenizer's size, unless it is bytes and some file does not say what made it.
  [[nodiscard]] std::optional<int64_t> implied_vocab_size() const;

  // Warns of validation text that is trained on, and of a data.validation_fraction that the user
  // has set to no effect.
  void warn_of_split(const DataConfig& config, bool is_fraction_set) const;

  // These refuse data that is too short, or has ids past the vocabulary.
  void check_training(const Config& config) const;
  // `most_tokens` is as train.eval_tokens.
  [[nodiscard]] std::optional<Sequences> validation_sequences(const ModelConfig& model,
                                                              int64_t most_tokens) const;

  // Collective. The record of a run that starts on this data. Refuses data that differs from rank
  // to rank.
  [[nodiscard]] DataRecord identify(const Job& job, const DataConfig& config) const;

  [[nodiscard]] Sequences training_sequences(const Config& config, const DataRecord& record) const;

 private:
  // What one path stands for.
  struct Entry {
    Corpus corpus;
    Corpus validation;        // that came with prepared data
    Corpus to_validate;       // if the path is named for that: prepared data gives only its own set
    std::vector<Path> files;  // of `corpus`, as the user knows them
    std::vector<Path> files_to_validate;
  };

  Entry open(const Job& job, const std::string& path, const std::string& key);
  [[nodiscard]] std::string name_of_source(const DataConfig& config, size_t index) const;
  void check_ids(const Corpus& corpus, const ModelConfig& model) const;

  SharedTokenizer tokenizer_;
  std::string validation_key_;
  TokenType token_type_;
  bool has_foreign_files_ = false;
  std::vector<WeightedCorpus> training_;
  std::optional<Corpus> validation_;
  std::vector<Entry> training_entries_;
  std::vector<Path> validation_files_;
};

// The first prepared folder among the training data, if there is one.
std::optional<Path> first_prepared_folder(const DataConfig& config);

}  // namespace conclave
