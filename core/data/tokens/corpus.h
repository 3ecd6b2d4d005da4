#pragma once

#include "core/data/tokens/token_file.h"

namespace conclave {

// Token files, or parts of them, joined into one array of tokens. Copies and slices share files.
class Corpus {
 public:
  Corpus() = default;
  explicit Corpus(const std::vector<Path>& token_files,
                  TokenType headerless = TokenType::automatic);

  [[nodiscard]] int64_t size() const { return parts_.empty() ? 0 : parts_.back().end; }
  [[nodiscard]] Corpus slice(int64_t begin, int64_t end) const;
  void append(const Corpus& other);

  [[nodiscard]] std::vector<const TokenFile*> files() const;

  // Throws an InputError for a token id that is not below `vocab_size`.
  void read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const;

  // Checks the ids before training starts. To stay fast, it reads only the first 2^26 tokens.
  void check_ids(int64_t vocab_size) const;

  // A checksum of up to 4 million tokens, sampled in evenly spaced pieces from the first token to
  // the last. Checkpoints store it, so the algorithm must never change.
  [[nodiscard]] uint64_t sampled_checksum() const;

 private:
  struct Part {
    std::shared_ptr<const TokenFile> file;
    int64_t offset;  // index of the part's first token in the file
    int64_t begin;   // the part is tokens [begin, end) of the corpus
    int64_t end;
  };

  void add(std::shared_ptr<const TokenFile> file, int64_t offset, int64_t count);

  std::vector<Part> parts_;
};

}  // namespace conclave
