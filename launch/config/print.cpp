#include "launch/config/print.h"

#include <algorithm>

#include "core/fields.h"
#include "core/util/json.h"
#include "core/util/text.h"

namespace conclave {
namespace {

template <class Value>
Json value_of(const Value& field) {
  return field;
}

Json value_of(const std::string& field) { return field.empty() ? Json() : Json(field); }

template <class Numbers>
Json value_of(const Numbers& field, const Real& /*rule*/) {
  return field;
}

Json value_of(int64_t field, const Whole& rule) {
  return rule.may_be_auto && field == 0 ? Json("auto") : Json(field);
}

template <class Enum>
Json value_of(Enum field, const Names& names) {
  return names.at(static_cast<size_t>(field));
}

Json tree_of(const Config& config) {
  Json tree;
  for_each_field(config, [&](std::string key, const auto& field, const auto&... rule) {
    std::ranges::replace(key, '.', '/');
    tree[Json::json_pointer("/" + key)] = value_of(field, rule...);
  });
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

std::string value_as_yaml(const Config& config, std::string key) {
  std::ranges::replace(key, '.', '/');
  return yaml_value(tree_of(config).at(Json::json_pointer("/" + key)));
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
