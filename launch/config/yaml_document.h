#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

namespace conclave {

// The text's one document, or null if it has none. Its depth and its size, with aliases written
// out, are limited. A fault is a YAML::Exception.
YAML::Node load_yaml(std::string text);

// The same, but a fault is an InputError that names `source`, the line and the column.
YAML::Node parse_yaml(std::string text, const std::string& source);

// Whether a node of such a document is null because nothing was written there.
bool is_blank(const YAML::Node& node);

}  // namespace conclave
