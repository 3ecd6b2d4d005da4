#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace conclave::jinja {

struct Token {
  enum class Kind : std::uint8_t {
    text,       // outside the tags
    output,     // {{
    statement,  // {%
    close,      // }} or %}
    name,
    string,  // with its escapes resolved
    number,
    symbol,
    end
  };

  Kind kind;
  std::string text;
  int line;
};

// Cuts a template into tokens, of which the last is `end`. Comments are dropped, and white space is
// trimmed as with trim_blocks and lstrip_blocks. After a Fault, `line` is the line at fault.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace conclave::jinja
