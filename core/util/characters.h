#pragma once

// For messages that point at a character in UTF-8 text.

#include <string>
#include <string_view>

namespace conclave {

// From 1, in characters.
size_t column_of(std::string_view line, size_t offset);

// The first character of a text that is not empty: `"x"`, `a tab`, `a no-break space (U+00A0)`.
std::string describe_character(std::string_view text);

// The offset of the first character beyond ASCII that looks like a space or like nothing, or npos.
size_t find_invisible(std::string_view text);

// ", which holds a no-break space (U+00A0)" if the text has such a character. Otherwise empty.
std::string note_on_invisible(std::string_view text);

}  // namespace conclave
