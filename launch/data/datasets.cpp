#include "launch/data/datasets.h"

#include <sys/stat.h>

#include <cmath>
#include <iomanip>

#include "core/data/text/columns.h"
#include "launch/data/conversation_sets.h"
#include "launch/data/example_cache.h"
#include "launch/data/text_cache.h"
#include "launch/hub/hub_data.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

using FileId = std::pair<dev_t, ino_t>;  // identifies a file, whichever path leads to it

FileId id_of(const Path& path) {
  struct stat status{};
  with_retries([&] {
    if (stat(path.c_str(), &status) != 0) fail_to("read", path, last_error());
  });
  return {status.st_dev, status.st_ino};
}

void add_files(const Corpus& corpus, std::vector<Path>& paths) {
  for (const TokenFile* file : corpus.files()) paths.push_back(file->path());
}

}  // namespace

Datasets::Datasets(const Job& job, const DataConfig& config, SharedTokenizer tokenizer,
                   std::string validation_key, SettingsFrom from)
    : tokenizer_(std::move(tokenizer)),
      validation_key_(std::move(validation_key)),
      token_type_(config.token_type),
      reading_(reading_options(config, from)),
      packs_(config.packing),
      truncates_(config.truncate),
      holds_out_(config.validation.empty() && config.validation_fraction > 0 &&
                 !config.train.empty()),
      date_(config.date) {
  if (holds_out_ || !config.validation.empty()) validation_.emplace();
  // Without data.weights, the entries are joined into one source.
  const bool mixes = !config.weights.empty();
  for (const std::string& path : config.train) {
    const Entry& entry =
        training_entries_.emplace_back(open(job, path, "data.train", DataUse::training));
    if (!mixes && (entry.examples.size() > 0) != (training_entries_[0].examples.size() > 0)) {
      throw AgreedError(
          "data.train has both conversations and plain text; set data.weights to mix them");
    }
    if (mixes || training_.empty()) {
      training_.push_back({{}, mixes ? config.weights[training_.size()] : 1});
      training_examples_.emplace_back();
    }
    add_training(entry, holds_out_ ? config.validation_fraction : 0);
  }
  for (size_t i = 0; i < config.validation.size(); ++i) {
    const Entry& entry = validation_entries_.emplace_back(
        open(job, config.validation[i], validation_key_, DataUse::validation));
    if (!config.validation_names.empty()) {
      const std::string& name = config.validation_names[i];
      const auto found = std::ranges::find(named_sets_, name, &NamedSet::name);
      NamedSet& set =
          found == named_sets_.end() ? named_sets_.emplace_back(NamedSet{name}) : *found;
      set.corpus.append(entry.to_validate);
      set.examples.append(entry.examples);
    }
    validation_->append(entry.to_validate);
    validation_examples_.append(entry.examples);
  }
  if (holds_out_) validation_key_ = "data.validation_fraction";
  if (!config.train.empty()) check_column_names(job);
}

// The entry goes to the last source. It holds out its own end, unless it has a validation set.
void Datasets::add_training(const Entry& entry, double held_out) {
  const auto kept_of = [&](int64_t size) -> int64_t {
    return size - std::llround(static_cast<double>(size) * held_out);
  };
  const Corpus& corpus = entry.corpus;
  const int64_t tokens = entry.validation.size() > 0 ? corpus.size() : kept_of(corpus.size());
  training_.back().corpus.append(corpus.slice(0, tokens));
  if (holds_out_) {
    validation_->append(corpus.slice(tokens, corpus.size()));
    validation_->append(entry.validation);
  }
  const Examples& examples = entry.examples;
  const int64_t together = reading_.use == RowUse::pairs ? 2 : 1;
  const int64_t units = examples.size() / together;
  const int64_t kept = together * std::max(std::min<int64_t>(1, units), kept_of(units));
  training_examples_.back().append(examples.slice(0, kept));
  validation_examples_.append(examples.slice(kept, examples.size()));
}

void Datasets::check_column_names(const Job& job) const {
  if (reading_.columns.empty()) return;
  job.run_with_heartbeat([&] {
    if (job.is_leader()) check_columns(read_files_, reading_);
  });
}

bool Datasets::has_conversations() const {
  const auto has_any = [](const Examples& examples) { return examples.size() > 0; };
  return has_any(validation_examples_) || std::ranges::any_of(training_examples_, has_any);
}

void Datasets::for_each_conversation(const std::function<void(Examples::Stored)>& visit) const {
  for (const Examples& examples : training_examples_) {
    for (int64_t i = 0; i < examples.size(); ++i) visit(examples[i]);
  }
}

int64_t Datasets::longest_conversation() const {
  int64_t longest = 0;
  const auto note = [&](Examples::Stored tokens) {
    longest = std::max(longest, std::ssize(tokens) - 1);
  };
  for_each_conversation(note);
  for (int64_t i = 0; i < validation_examples_.size(); ++i) note(validation_examples_[i]);
  return longest;
}

bool Datasets::overflows(const ModelConfig& model) const try {
  check_lengths(training_entries_, model);
  check_lengths(validation_entries_, model);
  return false;
} catch (const InputError&) {
  return true;
}

std::vector<int64_t> Datasets::text_sizes() const {
  std::vector<int64_t> sizes;
  for (const WeightedCorpus& source : training_) {
    if (source.corpus.size() > 0) sizes.push_back(source.corpus.size());
  }
  return sizes;
}

Datasets::Entry Datasets::open(const Job& job, const std::string& path, const std::string& key,
                               DataUse use) {
  const EntryFiles files = list_entry(job, path, key, reading_, use);
  for (const auto* read : {&files.conversations, &files.documents})
    read_files_.insert(read_files_.end(), read->begin(), read->end());
  Entry entry{.name = concat(key, " (", path, ")")};
  if (!files.conversations.empty()) {
    entry.examples = cached_examples(job, files.conversations, files.reading, tokenizer_, date_);
    entry.files = entry.files_to_validate = files.conversations;
    return entry;
  }
  if (reading_.use != RowUse::conversations) {
    throw AgreedError(
        concat(entry.name, " has no rows ",
               reading_.use == RowUse::pairs ? "with chosen and rejected"
                                             : "with a prompt, a question or messages",
               ", which this train.objective needs. data.columns names other fields"));
  }
  if (!files.documents.empty())
    entry.corpus = cached_tokens(job, files.documents, files.reading, tokenizer_);
  job.run_on_all_ranks([&] {
    const Corpus tokens(files.token_files, token_type_);
    const std::vector<const TokenFile*> opened = tokens.files();
    if (const auto odd = std::ranges::find_if(opened, &TokenFile::looks_32_bit);
        odd != opened.end()) {
      reject((*odd)->path().string(), " has no header, and its tokens look 32-bit: every second ",
             "16-bit value is tiny. Set ",
             reading_.from == SettingsFrom::data_keys ? "data.token_type" : "--token-type",
             " to uint32, or to uint16 if they are not");
    }
    entry.corpus.append(tokens);
    entry.files = files.documents;
    add_files(tokens, entry.files);
    entry.to_validate = entry.corpus;
    entry.files_to_validate = entry.files;
    for (const Path& folder : files.prepared) {
      const PreparedData prepared = open_prepared(folder);
      entry.corpus.append(prepared.training);
      entry.validation.append(prepared.validation);
      add_files(prepared.training, entry.files);
      const Corpus& own = prepared.validation.size() > 0 ? prepared.validation : prepared.training;
      entry.to_validate.append(own);
      add_files(own, entry.files_to_validate);
    }
    if (entry.corpus.size() == 0)
      reject(key, ": ", path, " is empty: it holds no text and no tokens");
    for (const Corpus* corpus : {&entry.corpus, &entry.validation}) {
      for (const TokenFile* file : corpus->files()) {
        if (file->fingerprint() == 0) {
          has_foreign_files_ = true;
        } else if (!tokenizer_->matches_fingerprint(file->fingerprint())) {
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

void Datasets::check_overlap() const {
  const auto ids_of = [](const Entry& entry) {
    std::vector<FileId> ids;
    std::ranges::transform(entry.files, std::back_inserter(ids), id_of);
    return ids;
  };
  std::map<FileId, size_t> entry_of;
  std::vector<std::vector<FileId>> ids;
  for (const Entry& entry : training_entries_) {
    const std::vector<FileId>& own = ids.emplace_back(ids_of(entry));
    for (size_t i = 0; i < own.size(); ++i) {
      const size_t first = entry_of.try_emplace(own[i], ids.size() - 1).first->second;
      if (!holds_out_ || first == ids.size() - 1) continue;
      // Entries of the same files hold out the same tokens.
      if (ids[first] == own) break;
      reject(
          entry.files[i].string(), " is in two entries of data.train, so what one holds out for ",
          "validation could be trained on through the other. Name it once, or set data.validation");
    }
  }
  for (const Entry& entry : validation_entries_) {
    for (const Path& file : entry.files_to_validate) {
      if (!entry_of.contains(id_of(file))) continue;
      reject(file.string(), " is in both data.train and data.validation, so val_loss would be ",
             "measured on what is trained on. Take it out of data.train, or leave data.validation ",
             "unset to hold out a share");
    }
  }
}

void Datasets::check_lengths(const std::vector<Entry>& entries, const ModelConfig& model) const {
  if (truncates_) return;
  for (const Entry& entry : entries)
    conclave::check_lengths(entry.examples, model.context_length, entry.name, reading_.from);
}

void Datasets::warn_of_split(const DataConfig& config, bool is_fraction_set) const {
  for (size_t i = 0; i < training_entries_.size(); ++i) {
    const Entry& entry = training_entries_[i];
    const auto held_out = static_cast<double>(entry.validation.size());
    const double all = held_out + static_cast<double>(entry.corpus.size());
    if (holds_out_ && is_fraction_set && held_out > 0 &&
        std::abs(config.validation_fraction * all - held_out) > 1) {
      log::warn(concat("data.validation_fraction has no effect on ", config.train[i],
                       ", which was prepared with a validation set of its own, a fraction of ",
                       std::setprecision(3), held_out / all,
                       ". Use `prepare --validation-fraction` to change that"));
    }
  }
}

void Datasets::prepare_training(const Config& config) {
  check_overlap();
  check_lengths(training_entries_, config.model);
  const Packing packing = !packs_               ? Packing::none
                          : config.data.shuffle ? Packing::best_fit
                                                : Packing::in_order;
  for (size_t i = 0; i < training_.size(); ++i) {
    if (training_examples_[i].size() > 0) {
      training_[i].examples =
          pack_examples(training_examples_[i], config.model, packing, truncates_, reading_.use,
                        name_of_source(config.data, i));
      check_teaches(*training_[i].examples, config.model, name_of_source(config.data, i));
      continue;
    }
    if (const int64_t size = training_[i].corpus.size(); size <= config.model.context_length) {
      reject(name_of_source(config.data, i), " is too short: it has ", plural(size, "token"),
             " to train on, and one sequence needs model.context_length + 1 = ",
             config.model.context_length + 1);
    }
    check_ids(training_[i].corpus, config.model);
  }
}

Sequences Datasets::training_sequences(const Config& config, const DataRecord& record) const {
  std::vector<WeightedCorpus> sources = training_;
  for (size_t i = 0; i < sources.size(); ++i) {
    sources[i].start = record.sources[i].start;
    sources[i].order = record.sources[i].order;
  }
  std::optional<uint64_t> shuffle_seed;
  if (config.data.shuffle) shuffle_seed = config.seed;
  Sequences sequences(sources, config.model.context_length, config.model.vocab_size, shuffle_seed,
                      record.mix_start);
  if (packs_) sequences.split_documents_at(tokenizer_->end_of_text());
  return sequences;
}

std::vector<ValidationSet> Datasets::validation_sets(const ModelConfig& model,
                                                     int64_t most_tokens) {
  if (!validation_) return {};
  check_lengths(holds_out_ ? training_entries_ : validation_entries_, model);
  std::vector<int64_t> token_bytes;
  if (implied_vocab_size()) {
    const Vocabulary& vocabulary = tokenizer_->vocabulary();
    for (const std::string& text : vocabulary.tokens) token_bytes.push_back(std::ssize(text));
    for (const AddedToken& token : vocabulary.added) {
      if (token.is_special) token_bytes.at(token.id) = 0;
    }
    if (vocabulary.end_of_text >= 0) token_bytes.at(vocabulary.end_of_text) = 0;
  }
  if (named_sets_.empty()) named_sets_.push_back({"", *validation_, validation_examples_});
  std::vector<ValidationSet> sets;
  for (const NamedSet& set : named_sets_) {
    if (const auto sequences = sequences_of(set, model, most_tokens))
      sets.push_back({set.name, *sequences, token_bytes});
  }
  return sets;
}

std::optional<Sequences> Datasets::sequences_of(const NamedSet& set, const ModelConfig& model,
                                                int64_t most_tokens) {
  const std::string key =
      set.name.empty() ? validation_key_ : concat(validation_key_, " (", set.name, ")");
  std::vector<WeightedCorpus> sources;
  int64_t length = model.context_length;
  if (set.corpus.size() >= 2) {
    check_ids(set.corpus, model);
    if (most_tokens > 0) length = std::min(length, most_tokens);
    sources.push_back({set.corpus});
  } else if (set.name.empty() ? !has_conversations() : set.examples.size() == 0) {
    reject(key, " gives ", plural(set.corpus.size(), "token"),
           " to evaluate on; it takes at least 2");
  }
  if (set.examples.size() > 0) {
    const auto packed =
        pack_examples(set.examples, model, packs_ ? Packing::best_fit : Packing::none, truncates_,
                      reading_.use, key);
    if (!holds_out_) check_teaches(*packed, model, key);
    validation_examples_identity_.tokens += packed->summary().identity.tokens;
    validation_examples_identity_.checksum += packed->summary().identity.checksum;
    if (packed->size() > 0) sources.push_back({.examples = packed});
  }
  if (sources.empty()) return {};  // too few conversations to hold one out
  Sequences all(sources, length, model.vocab_size);
  all.put_end_to_end();
  if (packs_) all.split_documents_at(tokenizer_->end_of_text());
  const int64_t each = std::max<int64_t>(1, all.epoch_tokens().inputs / all.per_epoch());
  return all.sample(most_tokens == 0 ? all.per_epoch()
                                     : std::clamp<int64_t>(most_tokens / each, 1, all.per_epoch()));
}

DataRecord Datasets::identify(const Job& job, const DataConfig& config) const {
  std::map<std::string, std::string> facts;
  const auto identity = [&](const std::string& name, const Corpus& corpus,
                            const DataIdentity& examples) {
    const DataIdentity found{
        corpus.size() + examples.tokens,
        (corpus.size() > 0 ? corpus.sampled_checksum() : 0) + examples.checksum};
    facts[name] =
        concat(plural(found.tokens, "token"), " with checksum ", std::hex, found.checksum);
    return found;
  };
  DataRecord record;
  job.run_on_all_ranks([&] {
    for (int64_t i = 0; i < std::ssize(training_); ++i) {
      const auto& examples = training_[i].examples;
      record.sources.push_back({config.train[i],
                                identity(name_of_source(config, i), training_[i].corpus,
                                         examples ? examples->summary().identity : DataIdentity{}),
                                training_[i].weight, 0, i});
    }
    if (validation_)
      record.validation =
          identity("the validation data", *validation_, validation_examples_identity_);
  });
  job.expect_same(facts);
  return record;
}

std::string Datasets::name_of_source(const DataConfig& config, size_t index) const {
  return concat("data.train (", config.train[index],
                config.train.size() > training_.size() ? ", ..." : "", ")");
}

std::optional<Path> first_prepared_folder(const DataConfig& config) {
  for (const std::string& path : config.train) {
    if (is_hub_data(path)) continue;
    const InputFiles files =
        find_inputs(path, "data.train", reading_options(config, SettingsFrom::data_keys));
    if (!files.prepared.empty()) return files.prepared[0];
  }
  return {};
}

}  // namespace conclave
