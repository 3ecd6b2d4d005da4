#include "core/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <memory>
#include <utility>

#include "core/util/error.h"

namespace conclave {
namespace {

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

// GPT-2's bytes_to_unicode: visible Latin-1 bytes map to themselves, and the others to U+0100 on.
constexpr std::array<int32_t, 256> printable_characters = [] {
  std::array<int32_t, 256> characters{};
  for (int32_t byte = 0, next = 256; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    characters[byte] = visible ? byte : next++;
  }
  return characters;
}();

}  // namespace

int32_t take_character(std::string_view& text) {
  int32_t character = -1;
  const auto length = utf8proc_iterate(bytes_of(text), std::ssize(text), &character);
  if (length <= 0) return -1;
  text.remove_prefix(length);
  return character;
}

size_t find_invalid_utf8(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    if (static_cast<unsigned char>(rest[0]) < 0x80) {
      rest.remove_prefix(1);
    } else if (take_character(rest) < 0) {
      return text.size() - rest.size();
    }
  }
  return std::string_view::npos;
}

std::string to_nfc(std::string_view text) {
  utf8proc_uint8_t* result = nullptr;
  const auto length =
      utf8proc_map(bytes_of(text), std::ssize(text), &result,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  if (length < 0) fail("cannot normalise text: ", utf8proc_errmsg(length));
  return {reinterpret_cast<const char*>(result), static_cast<size_t>(length)};
}

std::string to_printable(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    std::array<utf8proc_uint8_t, 4> encoded{};
    text.append(encoded.begin(),
                encoded.begin() + utf8proc_encode_char(printable_characters[byte], encoded.data()));
  }
  return text;
}

std::optional<std::string> from_printable(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const auto* found = std::ranges::find(printable_characters, take_character(text));
    if (found == printable_characters.end()) return {};
    bytes += static_cast<char>(found - printable_characters.begin());
  }
  return bytes;
}

std::string Utf8Stream::push(std::string_view bytes) {
  const auto leading_ones = [](char c) { return std::countl_one(static_cast<unsigned char>(c)); };
  std::string ready;
  for (const char byte : bytes) {
    if (leading_ones(byte) != 1) ready += finish();
    pending_ += byte;
    if (std::ssize(pending_) >= leading_ones(pending_[0])) ready += finish();
  }
  return ready;
}

std::string Utf8Stream::finish() {
  std::string text = std::exchange(pending_, {});
  return find_invalid_utf8(text) == std::string::npos ? text : "\uFFFD";
}

}  // namespace conclave
