#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/tokenizer/splitter.h"

namespace conclave {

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

  // The 256 bytes, then the end-of-text token.
  static Vocabulary of_bytes();
};

extern const char* const gpt2_pattern;

// Immutable, and shared between threads. `Encoder` does the work.
class Tokenizer {
 public:
  // `json` is the same vocabulary as a tokenizer.json; `source` names it in messages.
  Tokenizer(Vocabulary vocabulary, std::string json, std::string source);

  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }
  [[nodiscard]] const std::string& json() const { return json_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] int64_t size() const { return std::ssize(vocabulary_.tokens); }
  [[nodiscard]] int32_t end_of_text() const { return vocabulary_.end_of_text; }

  // Bytes takes any input, and has no text that stands for its end-of-text token.
  [[nodiscard]] bool is_bytes() const { return is_bytes_; }

  // Equal for tokenizers that give the same ids, whichever files they came from. Never zero.
  // Token shards store it, so it must not change.
  [[nodiscard]] uint64_t fingerprint() const { return fingerprint_; }

 private:
  friend class Encoder;

  struct Merge {
    uint32_t rank;
    int32_t result;
  };

  Vocabulary vocabulary_;
  std::string json_;
  std::string source_;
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
