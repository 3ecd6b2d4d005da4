#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

namespace conclave {

// Parses the text's only document, or returns null if it has none. Nesting depth, and size with
// aliases expanded, are limited. Errors are thrown as YAML::Exception.
YAML::Node load_yaml(std::string text);

// Like load_yaml, but throws an InputError that names `source`, the line and the column.
YAML::Node parse_yaml(std::string text, const std::string& source);

// Whether a node from load_yaml is null because its value was omitted, and not written as null.
bool is_blank(const YAML::Node& node);

}  // namespace conclave
