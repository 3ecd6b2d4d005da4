#include "core/fields.h"

#include <set>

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

Json value_of(const std::vector<int64_t>& field, const Whole& /*rule*/) { return field; }

template <class Enum>
Json value_of(Enum field, const Names& names) {
  return names.at(static_cast<size_t>(field));
}

}  // namespace

KeyRole role_of(std::string_view key) {
  const std::set<std::string_view> of_training{
      "model.dropout", "moe.balance_loss",    "moe.balance_weight", "moe.z_loss_weight",
      "moe.bias_rate", "moe.capacity_factor", "model.family"};
  if (of_training.contains(key) || !(key.starts_with("model.") || key.starts_with("moe."))) {
    return KeyRole::run;
  }
  const bool adds_state = key == "moe.use_noisy_top_k" || key == "moe.balance_counts";
  return adds_state ? KeyRole::training_parameters : KeyRole::inference;
}

Json values_by_key(const Config& config) {
  Json values;
  for_each_field(config, [&](const char* key, const auto& field, const auto&... rule) {
    values[key] = value_of(field, rule...);
  });
  return values;
}

}  // namespace conclave
