#pragma once

#include "core/data/tokens/token_file.h"

namespace conclave {

// Token files, or parts of them, as one run of tokens. Copies and slices share the files.
class Corpus {
 public:
  Corpus() = default;
  explicit Corpus(const std::vector<Path>& token_files,
                  TokenType headerless = TokenType::automatic);

  [[nodiscard]] int64_t size() const { return parts_.empty() ? 0 : parts_.back().end; }
  [[nodiscard]] Corpus slice(int64_t begin, int64_t end) const;
  void append(const Corpus& other);

  [[nodiscard]] std::vector<const TokenFile*> files() const;

  // Refuses an id that is not below `vocab_size`.
  void read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const;

  // Looks for such ids ahead of training, as far as a fraction of a second allows.
  void check_ids(int64_t vocab_size) const;

  // Of up to 4 million tokens, in pieces spread evenly from the first to the last.
  // Checkpoints store it, so it must never change.
  [[nodiscard]] uint64_t sampled_checksum() const;

 private:
  struct Part {
    std::shared_ptr<const TokenFile> file;
    int64_t offset;  // in the file
    int64_t begin;   // in the corpus
    int64_t end;
  };

  void add(std::shared_ptr<const TokenFile> file, int64_t offset, int64_t count);

  std::vector<Part> parts_;
};

}  // namespace conclave
