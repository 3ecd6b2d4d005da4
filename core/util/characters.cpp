#include "core/util/characters.h"

#include <utf8proc.h>

#include <algorithm>
#include <iomanip>

#include "core/util/text.h"

namespace conclave {
namespace {

// The first character's code point, or a negative number if it is not valid UTF-8.
int32_t first_code(std::string_view text) {
  int32_t code = -1;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return code;
}

bool is_invisible(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return code >= 0x80 && (category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_CF);
}

}  // namespace

size_t column_of(std::string_view line, size_t offset) {
  return 1 +
         std::ranges::count_if(line.substr(0, offset), [](char c) { return (c & 0xc0) != 0x80; });
}

std::string describe_character(std::string_view text) {
  const int32_t code = first_code(text);
  if (code < 0) return "a byte that is not UTF-8";
  if (code == '\t') return "a tab";
  if (code == '"' || code == '\'') return code == '"' ? "a double quote" : "a single quote";
  if (code >= ' ' && code < 0x7f) return concat('"', text[0], '"');
  const char* kind = "another character";
  if (code < 0xa0) kind = "a control character";
  if (is_invisible(code)) kind = "an invisible character";
  if (code == 0xa0 || code == 0x202f) kind = "a no-break space";
  if (code >= 0x2018 && code <= 0x201f) kind = "a curly quote";
  return concat(kind, " (U+", std::hex, std::uppercase, std::setfill('0'), std::setw(4), code, ")");
}

size_t find_invisible(std::string_view text) {
  for (size_t at = 0; at < text.size(); ++at) {
    if ((text[at] & 0xc0) == 0xc0 && is_invisible(first_code(text.substr(at)))) return at;
  }
  return std::string_view::npos;
}

std::string note_on_invisible(std::string_view text) {
  const size_t at = find_invisible(text);
  return at == std::string_view::npos ? "" : ", which holds " + describe_character(text.substr(at));
}

}  // namespace conclave
