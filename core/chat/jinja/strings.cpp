#include "core/chat/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>

#include "core/chat/jinja/limits.h"
#include "core/tokenizer/unicode.h"

namespace conclave::jinja {
namespace {

std::string_view last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && continues_character(text[start])) --start;
  return text.substr(start);
}

bool is_among(std::string_view character, std::optional<std::string_view> characters) {
  return characters ? find_text(*characters, character) != std::string_view::npos
                    : is_space(character);
}

// Removes the first character. A stray byte counts as U+FFFD.
int32_t take_code(std::string_view& text) {
  const int32_t code = take_character(text);
  if (code >= 0) return code;
  text.remove_prefix(1);
  return 0xfffd;
}

std::string escape(const char* prefix, int32_t code, int digits) {
  std::string text = prefix;
  while (digits-- > 0) text += "0123456789abcdef"[code >> 4 * digits & 15];
  return text;
}

bool is_printable(int32_t code) {
  return code == ' ' || std::strchr("CZ", utf8proc_category_string(code)[0]) == nullptr;
}

}  // namespace

std::string_view first_character(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && continues_character(text[end])) ++end;
  return text.substr(0, end);
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, continues_character);
}

std::string encode_character(int32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

bool is_space(std::string_view character) {
  const int32_t code = take_code(character);
  return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ') || code == 0x85 ||
         utf8proc_category_string(code)[0] == 'Z';
}

std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters) {
  while (!text.empty() && is_among(first_character(text), characters))
    text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters) {
  while (!text.empty() && is_among(last_character(text), characters))
    text.remove_suffix(last_character(text).size());
  return text;
}

std::string_view strip(std::string_view text, std::optional<std::string_view> characters) {
  return strip_right(strip_left(text, characters), characters);
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  if (from + part.size() > text.size()) return std::string_view::npos;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

std::vector<std::string_view> split(std::string_view text,
                                    std::optional<std::string_view> separator, int64_t most) {
  if (separator && separator->empty()) refuse("the separator is empty");
  std::vector<std::string_view> parts;
  if (!separator) text = strip_left(text);
  while (most < 0 || std::ssize(parts) < most) {
    size_t end = separator ? find_text(text, *separator) : 0;
    while (!separator && end < text.size() && !is_space(first_character(text.substr(end))))
      end += first_character(text.substr(end)).size();
    if (end >= text.size()) break;
    if (parts.size() == largest_list) refuse("a list has more than ", largest_list, " items");
    parts.push_back(text.substr(0, end));
    text = separator ? text.substr(end + separator->size()) : strip_left(text.substr(end));
  }
  if (separator || !text.empty()) parts.push_back(text);
  return parts;
}

std::string to_upper(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const int32_t code = take_code(text);
    result += code == U'ß' ? "SS" : encode_character(utf8proc_toupper(code));
  }
  return result;
}

std::string to_lower(std::string_view text) {
  std::string result;
  while (!text.empty()) result += encode_character(utf8proc_tolower(take_code(text)));
  return result;
}

std::string quoted_string(std::string_view text) {
  const auto has = [&](char quote) { return text.find(quote) != std::string_view::npos; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  std::string result(1, quote);
  while (!text.empty()) {
    const int32_t code = take_code(text);
    if (code == quote || code == '\\') {
      result += {'\\', static_cast<char>(code)};
    } else if (code == '\n' || code == '\r' || code == '\t') {
      result += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (is_printable(code)) {
      result += encode_character(code);
    } else {
      result += code < 0x100     ? escape("\\x", code, 2)
                : code < 0x10000 ? escape("\\u", code, 4)
                                 : escape("\\U", code, 8);
    }
  }
  return result + quote;
}

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  const bool is_plain = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 40> buffer{};
  char* end = std::to_chars(buffer.data(), buffer.data() + buffer.size(), number,
                            is_plain ? std::chars_format::fixed : std::chars_format::scientific)
                  .ptr;
  const std::string text(buffer.data(), end);
  return is_plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

std::string json_string(std::string_view text, bool is_ascii_only) {
  constexpr std::u32string_view named = U"\"\\\n\r\t\b\f";
  std::string result = "\"";
  while (!text.empty()) {
    const int32_t code = take_code(text);
    if (const size_t at = named.find(code); at != std::u32string_view::npos) {
      result += {'\\', "\"\\nrtbf"[at]};
    } else if (code >= ' ' && (code < 0x7f || !is_ascii_only)) {
      result += encode_character(code);
    } else if (code < 0x10000) {
      result += escape("\\u", code, 4);
    } else {
      result += escape("\\u", 0xd7c0 + (code >> 10), 4) + escape("\\u", 0xdc00 + (code & 0x3ff), 4);
    }
  }
  return result + '"';
}

}  // namespace conclave::jinja
