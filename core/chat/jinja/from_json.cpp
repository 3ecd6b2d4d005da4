#include "core/chat/jinja/from_json.h"

#include "core/tokenizer/unicode.h"

namespace conclave::jinja {
namespace {

Value checked_text(const std::string& text) {
  if (find_invalid_utf8(text) != std::string::npos) refuse("a string is not UTF-8");
  return text;
}

Value convert(const Json& json, int& depth) {
  const Nesting nesting(depth, deepest_value);
  if (json.is_string()) return checked_text(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)
    refuse("the number ", json.get<uint64_t>(), " is too large");
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    List items;
    for (const Json& item : json) items.push_back(convert(item, depth));
    return items;
  }
  if (!json.is_object()) return None{};
  Dict entries;
  for (const auto& [key, item] : json.items())
    entries.emplace_back(checked_text(key), convert(item, depth));
  return entries;
}

}  // namespace

Value value_from_json(const Json& json) try {
  int depth = 0;
  return convert(json, depth);
} catch (const Fault& fault) {
  reject(fault.what());
}

}  // namespace conclave::jinja
