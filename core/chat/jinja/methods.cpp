#include <algorithm>
#include <array>

#include "core/chat/jinja/builtins.h"
#include "core/chat/jinja/printing.h"
#include "core/chat/jinja/strings.h"

namespace conclave::jinja {
namespace {

constexpr std::array<std::string_view, 4> dict_methods{"get", "items", "keys", "values"};
constexpr std::array<std::string_view, 13> text_methods{
    "capitalize", "count",  "endswith", "find",       "join",  "lower", "lstrip",
    "replace",    "rstrip", "split",    "startswith", "strip", "upper"};

std::optional<std::string_view> optional_text(const Value& value) {
  if (value.is_undefined() || value.is_none()) return std::nullopt;
  return value.as_text();
}

int64_t optional_count(const Value& value) {
  return value.is_undefined() || value.is_none() ? -1 : value.as_integer();
}

Value on_dict(std::string_view name, const Dict& dict, const Arguments& arguments, Budget& budget) {
  if (name == "get") {
    const List given = arguments.bind(name, {"key", "default"});
    if (const Value* found = find_key(dict, given[0], budget)) return *found;
    return arguments.positional.size() > 1 ? given[1] : None{};
  }
  std::ignore = arguments.bind(name, {});
  if (name == "items") return pairs_of(dict, budget);
  budget.spend(dict.size());
  List items;
  items.reserve(dict.size());
  for (const auto& [key, value] : dict) items.push_back(name == "keys" ? key : value);
  return items;
}

Value as_list(const std::vector<std::string_view>& parts, Budget& budget) {
  budget.spend(4 * parts.size());
  return List(parts.begin(), parts.end());
}

Value replaced(std::string_view text, const List& given, Budget& budget) {
  const std::string& replacement = given[1].as_text();
  std::string result;
  bool is_first = true;
  for (const std::string_view part : split(text, given[0].as_text(), optional_count(given[2]))) {
    budget.spend(1);
    if (!is_first) append_text(result, replacement, budget);
    append_text(result, part, budget);
    is_first = false;
  }
  return result;
}

Value with_one_argument(std::string_view name, std::string_view text, const Value& given,
                        Budget& budget) {
  if (name.ends_with("strip")) {
    const auto characters = optional_text(given);
    budget.spend(text.size() * (characters ? characters->size() / 64 : 0));
    if (name == "strip") return strip(text, characters);
    return name == "lstrip" ? strip_left(text, characters) : strip_right(text, characters);
  }
  if (name.ends_with("with")) {
    return std::ranges::any_of(
        given.list() ? items_of(given, budget) : List{given}, [&](const Value& item) {
          const std::string& part = item.as_text();
          budget.spend_on_text(part.size());
          return name == "startswith" ? text.starts_with(part) : text.ends_with(part);
        });
  }
  if (name == "join") {
    const List items = items_of(given, budget);
    std::string result;
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) append_text(result, text, budget);
      append_text(result, items[i].as_text(), budget);
    }
    return result;
  }
  if (name == "count") return std::ssize(split(text, given.as_text(), -1)) - 1;
  const size_t at = find_text(text, given.as_text());
  return at == std::string::npos ? -1 : static_cast<int64_t>(count_characters(text.substr(0, at)));
}

Value on_text(std::string_view name, std::string_view text, const Arguments& arguments,
              Budget& budget) {
  budget.spend_on_text(text.size());
  if (name == "split") {
    const List given = arguments.bind(name, {"sep", "maxsplit"});
    return as_list(split(text, optional_text(given[0]), optional_count(given[1])), budget);
  }
  if (name == "replace")
    return replaced(text, arguments.bind(name, {"old", "new", "count"}), budget);
  if (name != "upper" && name != "lower" && name != "capitalize")
    return with_one_argument(name, text, arguments.bind(name, {"chars"})[0], budget);
  std::ignore = arguments.bind(name, {});
  budget.spend(text.size() / 2);
  if (name == "upper") return to_upper(text);
  const size_t capital = name == "lower" || text.empty() ? 0 : first_character(text).size();
  return to_upper(text.substr(0, capital)) + to_lower(text.substr(capital));
}

}  // namespace

List Arguments::bind(std::string_view callee,
                     const std::vector<std::string_view>& parameters) const {
  if (positional.size() > parameters.size())
    refuse(callee, " takes at most ", plural(std::ssize(parameters), "argument"), " here");
  List values = positional;
  values.resize(parameters.size());
  for (const auto& [name, value] : named) {
    const auto found = std::ranges::find(parameters, name);
    if (found == parameters.end()) refuse(callee, " takes no argument named ", name, " here");
    values[found - parameters.begin()] = value;
  }
  return values;
}

bool has_method(const Value& subject, std::string_view name) {
  return subject.dict() ? std::ranges::count(dict_methods, name) > 0
                        : subject.text() && std::ranges::count(text_methods, name) > 0;
}

Value call_method(std::string_view name, const Value& subject, const Arguments& arguments,
                  Budget& budget) {
  if (!has_method(subject, name))
    refuse("the method ", name, " of ", subject.describe(), " is not supported");
  return subject.dict() ? on_dict(name, *subject.dict(), arguments, budget)
                        : on_text(name, *subject.text(), arguments, budget);
}

}  // namespace conclave::jinja
