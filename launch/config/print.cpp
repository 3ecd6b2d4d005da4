#include "launch/config/print.h"

#include <algorithm>

#include "core/fields.h"
#include "core/util/json.h"
#include "core/util/text.h"

namespace conclave {
namespace {

Json tree_of(const Config& config) {
  const Json values = values_by_key(config);
  Json tree;
  for (const auto& [key, value] : values.items()) {
    std::string path = "/" + key;
    std::ranges::replace(path, '.', '/');
    tree[Json::json_pointer(path)] = value;
  }
  return tree;
}

// JSON values are YAML values, but YAML 1.1 readers take 1e-08 for text unless it has a point.
std::string yaml_value(const Json& value) {
  std::string text = to_line(value);
  if (value.is_number_float() && text.find('.') == std::string::npos) {
    text.insert(text.find('e'), ".0");
  }
  return text;
}

}  // namespace

std::string to_json(const Config& config) { return to_line(tree_of(config)); }

std::string value_as_yaml(const Config& config, const std::string& key) {
  return yaml_value(values_by_key(config).at(key));
}

std::string to_yaml(const Config& config) {
  const Json tree = tree_of(config);
  std::string text;
  for (const auto& [name, value] : tree.items()) {
    if (!value.is_object()) {
      text += concat(name, ": ", yaml_value(value), "\n");
      continue;
    }
    text += name + ":\n";
    for (const auto& [key, inner] : value.items()) {
      text += concat("  ", key, ": ", yaml_value(inner), "\n");
    }
  }
  return text;
}

}  // namespace conclave
