#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

namespace conclave {

// The text's one document, or null if it has none. Errors name `source` and the line.
YAML::Node parse_yaml(std::string text, const std::string& source);

}  // namespace conclave
