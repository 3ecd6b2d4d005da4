#pragma once

// Helpers for error messages that point at a character in UTF-8 text.

#include <string>
#include <string_view>

namespace conclave {

// The column of a byte offset, counted in characters from 1.
size_t column_of(std::string_view line, size_t offset);

// Describes the first character of a non-empty text: `"x"`, `a tab`, `a no-break space (U+00A0)`.
std::string describe_character(std::string_view text);

// The offset of the first non-ASCII space or invisible formatting character, or npos.
size_t find_invisible(std::string_view text);

// A suffix such as ", which holds a no-break space (U+00A0)", or "" if find_invisible finds none.
std::string note_on_invisible(std::string_view text);

}  // namespace conclave
