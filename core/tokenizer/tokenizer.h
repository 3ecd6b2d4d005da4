#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/tokenizer/sentence_piece.h"
#include "core/tokenizer/splitter.h"

namespace conclave {

// The version of the rules for reading a tokenizer's files. Version 1 ignores the post-processor
// and tokens added by other files, and reads split patterns as PCRE2 syntax. Data and models that
// were made with version 1 keep using it.
constexpr int64_t tokenizer_version = 2;

// A piece of text that is one token wherever it appears, such as <|endoftext|>.
struct AddedToken {
  int32_t id;
  bool is_special;
  bool after_normalizing;
  bool is_in_model = false;  // whether the BPE model's own vocabulary has it too
};

// The definition of a BPE tokenizer. The bytes tokenizer is one with no merges.
struct Vocabulary {
  std::vector<std::string> tokens;  // the bytes that each id decodes to; empty if not in use
  std::vector<std::pair<int32_t, int32_t>> merges;  // in order of priority
  std::vector<AddedToken> added;
  std::vector<std::string> patterns;  // pre-tokenizer regular expressions, applied in order
  std::optional<SentencePiece> sentence_piece;  // absent from byte-level BPE
  bool nfc = false;
  bool ignore_merges = false;  // ignore_merges: a word that is a token skips the merges
  int32_t end_of_text = -1;
  int32_t unknown = -1;         // the id for a byte that has no token; -1 drops such bytes
  bool fuses_unknown = false;   // consecutive unknown bytes become one token
  std::vector<int32_t> before;  // ids that the post-processor puts before a text
  std::vector<int32_t> after;
  int64_t version = tokenizer_version;
  uint64_t earlier_fingerprint = 0;  // the same files' fingerprint under version 1, if it differs

  // Each id's text as the encoder matches and merges it. For an added token it is the content.
  [[nodiscard]] const std::vector<std::string>& spellings() const {
    return sentence_piece ? sentence_piece->pieces : tokens;
  }

  // A hash of the tokens, merges, patterns, `sentence_piece` and `nfc`; never zero. Token shards
  // store it, so the algorithm must not change.
  [[nodiscard]] uint64_t fingerprint() const;

  // The 256 bytes, then the end-of-text token.
  static Vocabulary of_bytes();
};

extern const char* const gpt2_pattern;
extern const char* const qwen_pattern;

// A vocabulary and its lookup tables. It is immutable and thread-safe. `Encoder` encodes with it.
class Tokenizer {
 public:
  // `json` is the vocabulary as the text of a tokenizer.json. `source` names the tokenizer in
  // messages. `hf_metadata` is an HfMetadata (see hf_metadata.h) as JSON text.
  Tokenizer(Vocabulary vocabulary, std::string json, std::string source,
            std::string hf_metadata = "{}");

  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }
  [[nodiscard]] const std::string& json() const { return json_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] const std::string& hf_metadata() const { return hf_metadata_; }
  [[nodiscard]] int64_t size() const { return std::ssize(vocabulary_.tokens); }
  [[nodiscard]] int32_t end_of_text() const { return vocabulary_.end_of_text; }

  // Whether every text can be encoded without the unknown token, and without dropping a byte.
  [[nodiscard]] bool covers_every_character() const;

  // The bytes tokenizer accepts any input, even invalid UTF-8, and never encodes text as its
  // end-of-text token.
  [[nodiscard]] bool is_bytes() const { return is_bytes_; }

  // Equal for tokenizers with the same tokens, merges and patterns, whichever files they came from.
  [[nodiscard]] uint64_t fingerprint() const { return fingerprint_; }

  // Whether data or a model with this fingerprint was made with this tokenizer.
  [[nodiscard]] bool matches_fingerprint(uint64_t fingerprint) const {
    return fingerprint == fingerprint_ || fingerprint == vocabulary_.earlier_fingerprint;
  }

  // A hash of all that affects a document's ids. Use it only for caches: releases may change it.
  [[nodiscard]] uint64_t digest() const;

 private:
  friend class Encoder;

  struct Merge {
    uint32_t rank;
    int32_t result;
  };

  struct Match {
    std::string text;  // what the encoder looks for
    AddedToken token;
  };

  Vocabulary vocabulary_;
  std::string json_;
  std::string source_;
  std::string hf_metadata_;
  bool is_bytes_;
  uint64_t fingerprint_;
  std::vector<Splitter> splitters_;
  std::optional<Alphabet> alphabet_;              // only with `sentence_piece`
  std::unordered_map<std::string, int32_t> ids_;  // by spelling; ordinary tokens beat added ones
  std::array<int32_t, 256> byte_ids_{};           // -1 for a byte that has no token
  std::unordered_map<uint64_t, Merge> merges_;    // by pair_key
  std::array<std::vector<Match>, 256> added_by_first_byte_;  // longest first
};

using SharedTokenizer = std::shared_ptr<const Tokenizer>;

constexpr uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

}  // namespace conclave
