#include "launch/datasets.h"

#include <cmath>

#include "launch/log.h"
#include "launch/text_cache.h"

namespace conclave {

Datasets::Datasets(const Job& job, const DataConfig& config, SharedTokenizer tokenizer,
                   std::string validation_key)
    : tokenizer_(std::move(tokenizer)),
      validation_key_(std::move(validation_key)),
      token_type_(config.token_type) {
  // Without weights the entries are one corpus. Those that bring no validation set give up their
  // end.
  const bool mixes = !config.weights.empty();
  const bool splits =
      config.validation.empty() && config.validation_fraction > 0 && !config.train.empty();
  std::vector<Entry> entries;
  for (const std::string& path : config.train) {
    const Entry entry = open(job, path, "data.train");
    const bool joins = !mixes && !entries.empty() &&
                       entries.back().validation.size() + entry.validation.size() == 0;
    joins ? entries.back().corpus.append(entry.corpus) : entries.push_back(entry);
  }
  if (splits || !config.validation.empty()) validation_.emplace();
  for (auto& [corpus, own_validation] : entries) {
    if (splits && own_validation.size() == 0) {
      const int64_t kept = corpus.size() - std::llround(static_cast<double>(corpus.size()) *
                                                        config.validation_fraction);
      own_validation = corpus.slice(kept, corpus.size());
      corpus = corpus.slice(0, kept);
    }
    if (splits) validation_->append(own_validation);
    if (mixes || training_.empty())
      training_.push_back({{}, mixes ? config.weights[training_.size()] : 1});
    training_.back().corpus.append(corpus);
  }
  for (const std::string& path : config.validation) {
    const Entry entry = open(job, path, validation_key_);
    validation_->append(entry.validation.size() > 0 ? entry.validation : entry.corpus);
  }
  if (splits) validation_key_ = "data.validation_fraction";
}

Datasets::Entry Datasets::open(const Job& job, const std::string& path, const std::string& key) {
  InputFiles files;
  job.together([&] { files = list_inputs(path, key); });
  const std::string name = concat(key, " (", path, ")");
  job.expect_same({{name, concat(plural(std::ssize(files.documents), "document file"), ", ",
                                 plural(std::ssize(files.token_files), "token file"), " and ",
                                 plural(std::ssize(files.prepared), "prepared folder"))}});
  Entry entry;
  if (!files.documents.empty()) entry.corpus = cached_tokens(job, files.documents, tokenizer_);
  job.together([&] {
    const Corpus tokens(files.token_files, token_type_);
    const std::vector<const TokenFile*> opened = tokens.files();
    if (const auto odd = std::ranges::find_if(opened, &TokenFile::looks_32_bit);
        odd != opened.end()) {
      log::warn(
          concat((*odd)->path().string(),
                 " is read as 16-bit tokens, but looks 32-bit: every second value is tiny. Set ",
                 key == "--data" ? "--token-type" : "data.token_type", " to uint32, or to uint16"));
    }
    entry.corpus.append(tokens);
    for (const Path& folder : files.prepared) {
      const PreparedData prepared = open_prepared(folder);
      entry.corpus.append(prepared.training);
      entry.validation.append(prepared.validation);
    }
    if (entry.corpus.size() == 0)
      reject(key, ": ", path, " is empty: it holds no text and no tokens");
    for (const Corpus* corpus : {&entry.corpus, &entry.validation}) {
      for (const TokenFile* file : corpus->files()) {
        if (file->fingerprint() == 0) {
          has_foreign_files_ = true;
        } else if (!tokenizer_->made(file->fingerprint())) {
          reject(file->path().string(), ": this was made with another tokenizer than the model's (",
                 tokenizer_->source(),
                 "). Set data.tokenizer to its folder, or prepare the data again");
        }
      }
    }
  });
  return entry;
}

std::optional<int64_t> Datasets::implied_vocab_size() const {
  if (has_foreign_files_ && tokenizer_->is_bytes()) return {};
  return tokenizer_->size();
}

void Datasets::check_ids(const Corpus& corpus, const ModelConfig& model) const {
  const bool has_ours = std::ranges::any_of(
      corpus.files(), [](const TokenFile* file) { return file->fingerprint() != 0; });
  if (has_ours && model.vocab_size < tokenizer_->size()) {
    reject("model.vocab_size is ", model.vocab_size, ", but the tokenizer (", tokenizer_->source(),
           ") has ", tokenizer_->size(), " tokens");
  }
  if (has_foreign_files_) corpus.check_ids(model.vocab_size);
}

Sequences Datasets::training_sequences(const Config& config) const {
  for (size_t i = 0; i < training_.size(); ++i) {
    if (const int64_t size = training_[i].corpus.size(); size <= config.model.context_length) {
      reject(name_of_source(config.data, i), " is too short: it has ", plural(size, "token"),
             " to train on, and one sequence needs model.context_length + 1 = ",
             config.model.context_length + 1);
    }
    check_ids(training_[i].corpus, config.model);
  }
  std::optional<uint64_t> shuffle_seed;
  if (config.data.shuffle) shuffle_seed = config.seed;
  return {training_, config.model.context_length, config.model.vocab_size, shuffle_seed};
}

std::optional<Sequences> Datasets::validation_sequences(const ModelConfig& model) const {
  if (!validation_) return {};
  if (validation_->size() < 2) {
    reject(validation_key_, " gives ", plural(validation_->size(), "token"),
           " to evaluate on; it takes at least 2");
  }
  check_ids(*validation_, model);
  return Sequences({{*validation_}}, model.context_length, model.vocab_size);
}

void Datasets::compare_ranks(const Job& job, const Config& config) const {
  if (job.world()->size() == 1) return;
  std::map<std::string, std::string> facts;
  const auto describe = [&](const std::string& name, const Corpus& corpus) {
    facts[name] = concat(plural(corpus.size(), "token"), " with checksum ", std::hex,
                         corpus.sampled_checksum(config.model.vocab_size));
  };
  job.together([&] {
    for (size_t i = 0; i < training_.size(); ++i) {
      describe(name_of_source(config.data, i), training_[i].corpus);
    }
    if (validation_) describe("the validation data", *validation_);
  });
  job.expect_same(facts);
}

std::string Datasets::name_of_source(const DataConfig& config, size_t index) const {
  return concat("data.train (", config.train[index],
                config.train.size() > training_.size() ? ", ..." : "", ")");
}

std::optional<Path> first_prepared_folder(const DataConfig& config) {
  for (const std::string& path : config.train) {
    if (const InputFiles files = find_inputs(path, "data.train"); !files.prepared.empty())
      return files.prepared[0];
  }
  return {};
}

}  // namespace conclave
