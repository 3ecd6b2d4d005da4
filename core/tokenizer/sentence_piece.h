#pragma once

// SentencePiece-style BPE, as a tokenizer.json describes it. It merges characters instead of bytes,
// writes a space as a visible mark, and need not split a text into words.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace conclave {

struct Vocabulary;

constexpr std::string_view space_mark = "▁";

std::string mark_spaces(std::string_view text);

// The part of a Vocabulary that only this kind of tokenizer has.
struct SentencePiece {
  // Where Metaspace puts a mark, unless one is there: `first` at the start of a text, and `always`
  // after each added token too.
  enum class Prefix : std::uint8_t { never, first, always };

  std::vector<std::string> pieces;  // each id's text in tokenizer.json, such as "▁a" or "<0x0A>"
  bool normalizer_prepends = false;
  bool normalizer_replaces = false;
  Prefix prefix = Prefix::never;
  bool splits = false;         // each mark starts a word
  bool byte_fallback = false;  // a character that has no token becomes the tokens of its bytes

  // Applies the normalisers. Text that `continues` other text gets no mark before it.
  [[nodiscard]] std::string normalize(std::string_view text, bool continues = false) const;

  // The byte that a piece such as <0x0A> stands for, or -1.
  [[nodiscard]] int byte_of(std::string_view piece) const;

  // The bytes that a piece stands for in the middle of a text.
  [[nodiscard]] std::string decode(std::string_view piece) const;
};

// The tokens that merging starts from, and the places in a text that no merge can cross. All texts
// must be valid UTF-8. It is immutable and thread-safe.
class Alphabet {
 public:
  explicit Alphabet(const Vocabulary& vocabulary);

  // Appends the ids of a word's characters. Returns how many of its bytes had no token.
  int64_t spell(std::string_view word, std::vector<int32_t>& ids) const;

  // The length of the shortest start of `marked` that is sure to merge independently of the rest.
  // Cutting there keeps the cost of a long text linear, and lets its words be cached.
  [[nodiscard]] size_t first_word(std::string_view marked) const;

  // Whether no merge can cross the offset `cut`, which lies between two characters of `text`.
  [[nodiscard]] bool separates(std::string_view text, size_t cut) const;

  // Whether every character has a token, or a token for each of its bytes.
  [[nodiscard]] bool is_complete() const { return is_complete_; }

 private:
  [[nodiscard]] int32_t id_of(int32_t character) const;
  [[nodiscard]] bool may_join(int32_t left, int32_t right) const;

  std::vector<int32_t> character_ids_;  // by code point; -1 for a character that has no token
  std::array<int32_t, 256> byte_ids_{};
  // A hashed set of the pairs of characters that meet in a merge. A collision only lengthens a
  // word.
  std::vector<bool> joined_;
  int32_t unknown_;
  bool fuses_unknown_;
  bool splits_;
  bool is_complete_ = true;
};

}  // namespace conclave
