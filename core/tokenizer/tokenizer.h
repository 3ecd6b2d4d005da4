#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/tokenizer/splitter.h"

namespace conclave {

// How a tokenizer's files are read. Version 1 ignores the post-processor and the tokens that other
// files add, and takes split patterns as PCRE2 does. What was made with it keeps it.
constexpr int64_t tokenizer_version = 2;

// A piece of text that is one token wherever it appears, such as <|endoftext|>.
struct AddedToken {
  int32_t id;
  bool is_special;
  bool after_normalizing;
};

// A byte-level BPE. With no merges, it is the bytes tokenizer.
struct Vocabulary {
  std::vector<std::string> tokens;  // each id's bytes; empty for an id that is not in use
  std::vector<std::pair<int32_t, int32_t>> merges;  // in order of priority
  std::vector<AddedToken> added;
  std::vector<std::string> patterns;  // each splits the pieces that those before it made
  bool nfc = false;
  bool prefers_whole_words = false;  // a piece that is a token is not merged up from its bytes
  int32_t end_of_text = -1;
  int32_t unknown = -1;         // for a byte that has no token; with -1 that byte is left out
  bool fuses_unknown = false;   // a run of such bytes is one token
  std::vector<int32_t> before;  // what the post-processor puts around a text
  std::vector<int32_t> after;
  int64_t version = tokenizer_version;
  uint64_t earlier_fingerprint = 0;  // of the same files in version 1, if that is another

  // Token shards store it, so it must not change. Never zero.
  [[nodiscard]] uint64_t fingerprint() const;

  // The 256 bytes, then the end-of-text token.
  static Vocabulary of_bytes();
};

extern const char* const gpt2_pattern;
extern const char* const qwen_pattern;

// Immutable, and shared between threads. `Encoder` does the work.
class Tokenizer {
 public:
  // `json` is the same vocabulary as a tokenizer.json; `source` names it in messages.
  // `heritage` is a JSON object, which heritage.h describes.
  Tokenizer(Vocabulary vocabulary, std::string json, std::string source,
            std::string heritage = "{}");

  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }
  [[nodiscard]] const std::string& json() const { return json_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] const std::string& heritage() const { return heritage_; }
  [[nodiscard]] int64_t size() const { return std::ssize(vocabulary_.tokens); }
  [[nodiscard]] int32_t end_of_text() const { return vocabulary_.end_of_text; }

  // Bytes takes any input, and has no text that stands for its end-of-text token.
  [[nodiscard]] bool is_bytes() const { return is_bytes_; }

  // Equal for tokenizers with the same tokens, merges and patterns, whichever files they came from.
  [[nodiscard]] uint64_t fingerprint() const { return fingerprint_; }

  // Whether ids that carry this fingerprint were made with this tokenizer.
  [[nodiscard]] bool made(uint64_t fingerprint) const {
    return fingerprint == fingerprint_ || fingerprint == vocabulary_.earlier_fingerprint;
  }

  // Covers everything that decides a document's ids. For caches: it may change between releases.
  [[nodiscard]] uint64_t digest() const;

 private:
  friend class Encoder;

  struct Merge {
    uint32_t rank;
    int32_t result;
  };

  Vocabulary vocabulary_;
  std::string json_;
  std::string source_;
  std::string heritage_;
  bool is_bytes_;
  uint64_t fingerprint_;
  std::vector<Splitter> splitters_;
  std::unordered_map<std::string, int32_t> ids_;  // of the tokens that are not added ones
  std::array<int32_t, 256> byte_ids_{};           // -1 for a byte that has no token
  std::unordered_map<uint64_t, Merge> merges_;    // by pair_key
  std::array<std::vector<AddedToken>, 256> added_by_first_byte_;  // longest first
};

using SharedTokenizer = std::shared_ptr<const Tokenizer>;

constexpr uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

}  // namespace conclave
