#include "core/fields.h"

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
  return rule.may_be_auto && field == rule.automatic() ? Json("auto") : Json(field);
}

Json value_of(const std::vector<int64_t>& field, const Whole& /*rule*/) { return field; }

template <class Enum>
Json value_of(Enum field, const Names& names) {
  return names.at(static_cast<size_t>(field));
}

KeyRole role_of_section(std::string_view key) {
  if (key.starts_with("model.") || key.starts_with("moe.")) return KeyRole::inference;
  if (key.starts_with("lora.")) return KeyRole::adapters;
  if (key.starts_with("parallel.") || key.starts_with("checkpoint.")) return KeyRole::execution;
  return KeyRole::training;
}

}  // namespace

Key::Key(const char* name, FreeFor free_for)
    : name(name), role(role_of_section(name)), free_for(free_for) {}

const std::vector<Key>& all_keys() {
  static const std::vector<Key> keys = [] {
    std::vector<Key> all;
    const Config defaults;
    for_each_field(defaults, [&](const Key& key, const auto&...) { all.push_back(key); });
    return all;
  }();
  return keys;
}

const Key& find_key(std::string_view name) {
  const auto found = std::ranges::find(all_keys(), name, &Key::name);
  if (found == all_keys().end()) fail("there is no key ", name);
  return *found;
}

bool is_path_key(std::string_view key) {
  const auto found = std::ranges::find(all_keys(), key, &Key::name);
  return found != all_keys().end() && found->role == KeyRole::path;
}

Names scorings() { return {scoring_names.begin(), scoring_names.end()}; }

Json values_by_key(const Config& config) {
  Json values;
  for_each_field(config, [&](const char* key, const auto& field, const auto&... rule) {
    values[key] = value_of(field, rule...);
  });
  return values;
}

}  // namespace conclave
