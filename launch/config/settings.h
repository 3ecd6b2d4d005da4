#pragma once

// What the user wrote, before it means anything: dotted keys, values as text, and where each was.

#include <map>
#include <string>
#include <vector>

#include "core/util/files.h"

namespace conclave {

struct Setting {
  std::vector<std::string> values;  // one, unless it is a list
  bool is_list = false;
  std::string origin;  // "run.yaml:12"
};

// A key set to null, or to nothing, is left out, and so takes its default.
struct Settings : std::map<std::string, Setting> {
  using map::map;
  std::map<std::string, std::string> blank;  // the keys that were set to nothing, and where
};

// Unknown and repeated keys are refused with their line.
Settings read_settings(const Path& file, const std::vector<std::string>& overrides = {});
Settings parse_settings(const std::string& yaml, const std::string& source);

// `assignment` is a dotted key, "=" and a YAML value. A path is kept as typed, unless it is null,
// a list or one quoted string.
void apply_override(Settings& settings, const std::string& assignment,
                    const std::string& origin = "command line");

}  // namespace conclave
