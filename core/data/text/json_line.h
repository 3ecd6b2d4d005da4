#pragma once

// Finds one string field in a line of JSON Lines, or in another record. The rest is validated, but
// not stored. The dialect is that of Python's json module, which writes most such files. It allows
// NaN, Infinity, numbers of any size and lone surrogates, all of which nlohmann-json rejects.

#include <string>
#include <string_view>

namespace conclave {

struct JsonLine {
  std::string_view field;  // still escaped, without quotes; null if absent or not a string
  bool has_field = false;  // whether it is there with any value but null
  std::string fault;       // the syntax error, or empty if the line is one JSON object
  size_t fault_offset = 0;
};

// If the field appears more than once, the last value is used.
JsonLine scan_json_line(std::string_view line, std::string_view field_name);

// Unescapes a field that scan_json_line has found. A lone surrogate becomes U+FFFD.
std::string unescape_json(std::string_view field);

// Rewrites a line that has no fault so that nlohmann-json accepts it. NaN, Infinity and numbers
// beyond a double's range become null, and a lone surrogate becomes U+FFFD.
std::string to_standard_json(std::string_view line);

}  // namespace conclave
