#pragma once

// Finds one string field in a line of JSON Lines. The rest of the line is checked, but not built.
// The dialect is that of Python's json module, which writes most such files: NaN, Infinity, numbers
// of any size, and halves of surrogate pairs. nlohmann-json refuses all of those.

#include <string>
#include <string_view>

namespace conclave {

struct JsonLine {
  std::string_view field;  // between its quotes; null if the field is absent or not a string
  std::string fault;       // empty if the line is one JSON object
  size_t fault_offset = 0;
};

// Of a field that is given twice, the last counts.
JsonLine scan_json_line(std::string_view line, std::string_view field_name);

// The text of a field that scan_json_line has found. A lone surrogate becomes U+FFFD.
std::string unescape_json(std::string_view field);

}  // namespace conclave
