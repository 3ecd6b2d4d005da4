#include "launch/datasets.h"

#include <cmath>

#include "core/data/tokenizer.h"
#include "core/util/error.h"
#include "launch/log.h"

namespace conclave {
namespace {

void check_vocabulary(const Corpus& corpus, const ModelConfig& model, const std::string& key) {
  if (corpus.has_text() && model.vocab_size < ByteTokenizer::vocab_size) {
    reject("model.vocab_size is ", model.vocab_size, ", but the text in ", key, " needs ",
           ByteTokenizer::vocab_size, ": 256 bytes and an end-of-text token");
  }
  if (corpus.has_token_files()) corpus.check_ids(model.vocab_size);
}

}  // namespace

Corpus open_corpus(const std::vector<std::string>& paths, const std::string& key) {
  Corpus corpus(paths, key);
  if (const std::vector<Path>& skipped = corpus.skipped_files(); !skipped.empty()) {
    log::warn(concat(key, ": left out ", plural(std::ssize(skipped), "binary file"),
                     skipped.size() > 1 ? ", such as " : ": ", skipped[0].string()));
  }
  return corpus;
}

Datasets::Datasets(const DataConfig& config) {
  if (config.train.empty()) {
    reject("data.train is required: name a text file, a folder or a token file");
  }
  training = open_corpus(config.train, "data.train");
  if (!config.validation.empty()) {
    validation = open_corpus(config.validation, "data.validation");
  } else if (config.validation_fraction > 0) {
    const int64_t size = training.size();
    const int64_t held_out = std::llround(static_cast<double>(size) * config.validation_fraction);
    validation = training.slice(size - held_out, size);
    training = training.slice(0, size - held_out);
  }
}

std::optional<int64_t> Datasets::implied_vocab_size() const {
  if (training.has_token_files() || (validation && validation->has_token_files())) return {};
  return ByteTokenizer::vocab_size;
}

Sequences Datasets::training_sequences(const Config& config) const {
  if (training.size() <= config.model.context_length) {
    reject("data.train (", config.data.train[0], config.data.train.size() > 1 ? ", ..." : "",
           ") is too short: it has ", plural(training.size(), "token"),
           " to train on, and one sequence needs model.context_length + 1 = ",
           config.model.context_length + 1);
  }
  check_vocabulary(training, config.model, "data.train");
  std::optional<uint64_t> shuffle_seed;
  if (config.data.shuffle) shuffle_seed = config.seed;
  return {training, config.model.context_length, config.model.vocab_size, shuffle_seed};
}

std::optional<Sequences> Datasets::validation_sequences(const Config& config) const {
  if (!validation) return {};
  const bool is_split = config.data.validation.empty();
  return evaluation_sequences(*validation, config.model,
                              is_split ? "data.validation_fraction" : "data.validation");
}

Sequences evaluation_sequences(const Corpus& corpus, const ModelConfig& model,
                               const std::string& key) {
  if (corpus.size() < 2) {
    reject(key, " gives ", plural(corpus.size(), "token"), " to evaluate on; it takes at least 2");
  }
  check_vocabulary(corpus, model, key);
  return {corpus, model.context_length, model.vocab_size};
}

}  // namespace conclave
