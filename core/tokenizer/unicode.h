#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace conclave {

constexpr bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

// Removes and returns the first character, or returns -1 and leaves the text as it is.
int32_t take_character(std::string_view& text);

// The offset of the first byte that is not valid UTF-8, or npos.
size_t find_invalid_utf8(std::string_view text);

std::string to_nfc(std::string_view text);

// Byte-level vocabularies write each byte as one printable character: a space is "Ġ".
std::string to_printable(std::string_view bytes);
std::optional<std::string> from_printable(std::string_view text);

// Turns a stream of bytes into valid UTF-8. It buffers a character until it is complete, and
// replaces invalid bytes with U+FFFD.
class Utf8Stream {
 public:
  std::string push(std::string_view bytes);
  std::string finish();

 private:
  std::string pending_;
};

}  // namespace conclave
