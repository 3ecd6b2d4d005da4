#pragma once

#include <string>

#include "core/data/token_file.h"

namespace conclave {

// Files and folders as one run of tokens. Copies and slices share the files.
class Corpus {
 public:
  Corpus() = default;

  // A folder stands for the files below it, in order of path, without hidden and binary ones.
  // `key` is the setting that the paths came from, for messages.
  Corpus(const std::vector<std::string>& paths, const std::string& key);

  [[nodiscard]] int64_t size() const { return end_ - begin_; }
  [[nodiscard]] Corpus slice(int64_t begin, int64_t end) const;

  [[nodiscard]] int64_t file_count() const { return std::ssize(contents_->files); }
  [[nodiscard]] bool has_text() const;
  [[nodiscard]] bool has_token_files() const;
  [[nodiscard]] const std::vector<Path>& skipped_files() const { return contents_->skipped; }

  // Refuses an id that is not below `vocab_size`.
  void read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const;

  // Looks for such ids ahead of training, as far as a fraction of a second allows.
  void check_ids(int64_t vocab_size) const;

 private:
  struct Contents {
    std::vector<TokenFile> files;
    std::vector<int64_t> starts;
    std::vector<Path> skipped;
  };

  std::shared_ptr<const Contents> contents_ = std::make_shared<Contents>();
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

}  // namespace conclave
