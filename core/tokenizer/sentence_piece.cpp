#include "core/tokenizer/sentence_piece.h"

#include <algorithm>
#include <utility>

#include "core/tokenizer/tokenizer.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

constexpr int32_t mark_character = 0x2581;
constexpr int pair_bits = 22;

size_t pair_slot(int32_t left, int32_t right) {
  return pair_key(left, right) * 0x9e3779b97f4a7c15 >> (64 - pair_bits);
}

int32_t first_character(std::string_view text) { return take_character(text); }

int32_t last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && continues_character(text[start])) --start;
  return first_character(text.substr(start));
}

}  // namespace

std::string mark_spaces(std::string_view text) {
  std::string marked;
  for (const char c : text) {
    if (c == ' ') {
      marked += space_mark;
    } else {
      marked += c;
    }
  }
  return marked;
}

std::string SentencePiece::normalize(std::string_view text, bool continues) const {
  std::string normal = normalizer_replaces ? mark_spaces(text) : std::string(text);
  if (normalizer_prepends && !continues && !text.empty()) normal.insert(0, space_mark);
  return normal;
}

int SentencePiece::byte_of(std::string_view piece) const {
  constexpr std::string_view digits = "0123456789ABCDEF";
  if (!byte_fallback || piece.size() != 6 || !piece.starts_with("<0x") || !piece.ends_with('>'))
    return -1;
  const size_t high = digits.find(piece[3]);
  const size_t low = digits.find(piece[4]);
  return std::max(high, low) < digits.size() ? static_cast<int>(16 * high + low) : -1;
}

std::string SentencePiece::decode(std::string_view piece) const {
  if (const int byte = byte_of(piece); byte >= 0) return {static_cast<char>(byte)};
  std::string bytes;
  while (!piece.empty()) {
    const bool is_mark = piece.starts_with(space_mark);
    bytes += is_mark ? ' ' : piece[0];
    piece.remove_prefix(is_mark ? space_mark.size() : 1);
  }
  return bytes;
}

Alphabet::Alphabet(const Vocabulary& vocabulary)
    : joined_(size_t{1} << pair_bits),
      unknown_(vocabulary.unknown),
      fuses_unknown_(vocabulary.fuses_unknown),
      splits_(vocabulary.sentence_piece->splits) {
  const SentencePiece& style = *vocabulary.sentence_piece;
  std::vector<bool> is_outside(style.pieces.size());
  for (const AddedToken& added : vocabulary.added) is_outside[added.id] = !added.is_in_model;
  byte_ids_.fill(-1);
  for (int32_t id = 0; id < std::ssize(style.pieces); ++id) {
    std::string_view piece = style.pieces[id];
    if (piece.empty() || is_outside[id]) continue;
    if (const int byte = style.byte_of(piece); byte >= 0) byte_ids_[byte] = id;
    const int32_t character = take_character(piece);
    if (!piece.empty()) continue;
    if (character >= std::ssize(character_ids_)) character_ids_.resize(character + 1, -1);
    character_ids_[character] = id;
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (byte_ids_[byte] < 0 && (byte >= 0x80 || id_of(byte) < 0)) is_complete_ = false;
  }
  for (const auto& [left, right] : vocabulary.merges) {
    joined_[pair_slot(last_character(style.pieces[left]), first_character(style.pieces[right]))] =
        true;
  }
}

int32_t Alphabet::id_of(int32_t character) const {
  return static_cast<size_t>(character) < character_ids_.size() ? character_ids_[character] : -1;
}

// As in the tokenizers library, an unknown token waits for the next character that is not spelt in
// bytes.
int64_t Alphabet::spell(std::string_view word, std::vector<int32_t>& ids) const {
  const auto byte_id = [&](unsigned char byte) { return byte_ids_[byte]; };
  int64_t unknown_bytes = 0;
  bool owes_unknown = false;
  while (!word.empty()) {
    std::string_view bytes = word;
    const int32_t id = id_of(take_character(word));
    bytes.remove_suffix(word.size());
    if (id >= 0) {
      if (std::exchange(owes_unknown, false)) ids.push_back(unknown_);
      ids.push_back(id);
    } else if (std::ranges::all_of(bytes, [&](char byte) { return byte_id(byte) >= 0; })) {
      for (const char byte : bytes) ids.push_back(byte_id(byte));
    } else {
      unknown_bytes += std::ssize(bytes);
      if (std::exchange(owes_unknown, unknown_ >= 0) && !fuses_unknown_) ids.push_back(unknown_);
    }
  }
  if (owes_unknown) ids.push_back(unknown_);
  return unknown_bytes;
}

bool Alphabet::may_join(int32_t left, int32_t right) const {
  if (splits_ && right == mark_character) return false;
  const bool has_left = id_of(left) >= 0;
  const bool has_right = id_of(right) >= 0;
  // An unknown character may be dropped or fused, so it stays with its neighbours.
  if (!is_complete_ && !(has_left && has_right)) return true;
  // A merge sees a character that has no token as pieces of the form <0x0A>.
  return joined_[pair_slot(has_left ? left : '>', has_right ? right : '<')];
}

size_t Alphabet::first_word(std::string_view marked) const {
  std::string_view rest = marked;
  for (int32_t left = take_character(rest); !rest.empty();) {
    const size_t length = marked.size() - rest.size();
    const int32_t right = take_character(rest);
    if (!may_join(std::exchange(left, right), right)) return length;
  }
  return marked.size();
}

bool Alphabet::separates(std::string_view text, size_t cut) const {
  const auto marked = [](int32_t c) { return c == ' ' ? mark_character : c; };
  return !may_join(marked(last_character(text.substr(0, cut))),
                   marked(first_character(text.substr(cut))));
}

}  // namespace conclave
