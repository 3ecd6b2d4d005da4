#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/chat/jinja/builtins.h"
#include "core/chat/jinja/operators.h"
#include "core/chat/jinja/printing.h"
#include "core/chat/jinja/strings.h"

namespace conclave::jinja {
namespace {

// One use of a filter.
struct Use {
  std::string_view name;
  const Value& subject;
  const Arguments& arguments;
  Budget& budget;

  [[nodiscard]] List bind(const std::vector<std::string_view>& parameters) const {
    return arguments.bind(name, parameters);
  }
  void expect_no_arguments() const { std::ignore = bind({}); }
  [[nodiscard]] List items() const { return items_of(subject, budget); }
  [[nodiscard]] std::string text() const { return to_text(subject, budget); }
};

bool is_given(const Value& value) { return !value.is_undefined() && !value.is_none(); }

// Follows a path such as "function.name". Without one, it returns the item.
Value follow(Value item, const Value& path, Budget& budget) {
  if (!is_given(path)) return item;
  if (!path.text()) return look_up(item, path, false, budget);
  budget.spend(path.text()->size());
  for (const std::string_view part : split(*path.text(), ".", -1)) {
    int64_t index = 0;
    const char* start = part.data();
    const bool is_index = !part.empty() && std::from_chars(start, start + part.size(), index).ptr ==
                                               start + part.size();
    item = look_up(item, is_index ? Value(index) : Value(part), false, budget);
  }
  return item;
}

Value sort_key(const Value& value, const Value& is_case_sensitive, Budget& budget) {
  return value.text() && !is_case_sensitive.is_true() ? call_method("lower", value, {}, budget)
                                                      : value;
}

Value sorted(const List& items, const Value& path, const Value& is_case_sensitive,
             const Value& is_reversed, Budget& budget) {
  Dict keyed;
  keyed.reserve(items.size());
  for (const Value& item : items)
    keyed.emplace_back(sort_key(follow(item, path, budget), is_case_sensitive, budget), item);
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return compare(is_reversed.is_true() ? ">" : "<", a.first, b.first, budget);
  });
  List result;
  result.reserve(items.size());
  for (const auto& entry : keyed) result.push_back(entry.second);
  return result;
}

// The arguments after the first `count` positional ones.
Arguments after(const Use& use, size_t count) {
  const List& given = use.arguments.positional;
  if (given.size() < count) refuse(use.name, " needs an argument");
  return {List(given.begin() + static_cast<int64_t>(count), given.end()), use.arguments.named};
}

std::string indent_of(const Value& width, Budget& budget) {
  return width.text() ? to_text(width, budget) : calculate("*", " ", width, budget).as_text();
}

Value json_filter(const Use& use) {
  const List given = use.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.is_ascii_only = given[0].is_true(), .sorts_keys = given[3].is_true()};
  if (is_given(given[1])) {
    style.indent = indent_of(given[1], use.budget);
    style.item_separator = ",";
  }
  if (is_given(given[2])) {
    const List separators = items_of(given[2], use.budget);
    if (separators.size() != 2) refuse("tojson needs two separators");
    style.item_separator = to_text(separators[0], use.budget);
    style.key_separator = to_text(separators[1], use.budget);
  }
  return to_json_text(use.subject, style, use.budget);
}

Value length_filter(const Use& use) {
  use.expect_no_arguments();
  const Value& subject = use.subject;
  if (subject.text()) {
    use.budget.spend_on_text(subject.text()->size());
    return static_cast<int64_t>(count_characters(*subject.text()));
  }
  if (subject.dict()) return std::ssize(*subject.dict());
  if (subject.is_undefined()) return int64_t{0};
  if (!subject.list() || subject.sequence() == Sequence::iterator)
    refuse(subject.describe(), " has no length");
  return std::ssize(*subject.list());
}

Value method_filter(const Use& use) {
  return call_method(use.name == "trim" ? "strip" : use.name, use.text(), use.arguments,
                     use.budget);
}

Value string_filter(const Use& use) {
  use.expect_no_arguments();
  return use.text();
}

Value default_filter(const Use& use) {
  const List given = use.bind({"default_value", "boolean"});
  if (given[1].is_true() ? use.subject.is_true() : !use.subject.is_undefined()) return use.subject;
  return given[0].is_undefined() && use.arguments.positional.empty() ? "" : given[0];
}

Value join_filter(const Use& use) {
  const List given = use.bind({"d", "attribute"});
  List parts = use.items();
  for (Value& part : parts) part = to_text(follow(part, given[1], use.budget), use.budget);
  return call_method("join", to_text(given[0], use.budget), {.positional = List(1, parts)},
                     use.budget);
}

Value items_filter(const Use& use) {
  use.expect_no_arguments();
  if (use.subject.is_undefined()) return {List(), Sequence::iterator};
  if (!use.subject.dict()) refuse("items needs a mapping, but found ", use.subject.describe());
  return {pairs_of(*use.subject.dict(), use.budget), Sequence::iterator};
}

Value list_filter(const Use& use) {
  use.expect_no_arguments();
  return use.items();
}

Value end_filter(const Use& use) {
  use.expect_no_arguments();
  const Value items = use.subject.list() || use.subject.text() ? use.subject : use.items();
  return look_up(items, int64_t{use.name == "first" ? 0 : -1}, false, use.budget);
}

Value reverse_filter(const Use& use) {
  use.expect_no_arguments();
  if (use.subject.text()) return slice(use.subject, None{}, None{}, int64_t{-1}, use.budget);
  List items = use.items();
  std::ranges::reverse(items);
  return {std::move(items), Sequence::iterator};
}

Value select_filter(const Use& use) {
  const List& given = use.arguments.positional;
  const size_t test = use.name.ends_with("attr") ? 1 : 0;
  const bool has_test = given.size() > test;
  const Arguments rest = after(use, has_test ? test + 1 : test);
  List kept;
  for (const Value& item : use.subject.is_true() ? use.items() : List()) {
    const Value tested = test > 0 ? follow(item, given[0], use.budget) : item;
    const bool passes =
        has_test ? apply_test(given[test].as_text(), tested, rest, use.budget) : tested.is_true();
    if (passes == use.name.starts_with("select")) kept.push_back(item);
  }
  return {std::move(kept), Sequence::iterator};
}

Value map_filter(const Use& use) {
  List items = use.subject.is_true() ? use.items() : List();
  if (use.arguments.positional.empty()) {
    const List given = use.bind({"attribute", "default"});
    for (Value& item : items) {
      item = follow(item, given[0], use.budget);
      if (item.is_undefined() && is_given(given[1])) item = given[1];
    }
  } else {
    const std::string& filter = use.arguments.positional[0].as_text();
    if (filter == "map") refuse("map within map is not supported");
    const Arguments rest = after(use, 1);
    for (Value& item : items) item = apply_filter(filter, item, rest, use.budget);
  }
  return {std::move(items), Sequence::iterator};
}

Value sort_filter(const Use& use) {
  const List given = use.bind({"reverse", "case_sensitive", "attribute"});
  return sorted(use.items(), given[2], given[1], given[0], use.budget);
}

Value dictsort_filter(const Use& use) {
  const List given = use.bind({"case_sensitive", "by", "reverse"});
  if (!use.subject.dict()) refuse("dictsort needs a mapping, but found ", use.subject.describe());
  const int64_t place = are_equal(given[1], "value", use.budget) ? 1 : 0;
  return sorted(pairs_of(*use.subject.dict(), use.budget), place, given[0], given[2], use.budget);
}

Value unique_filter(const Use& use) {
  const List given = use.bind({"case_sensitive", "attribute"});
  Dict seen;
  List kept;
  for (const Value& item : use.items()) {
    set_key(seen, sort_key(follow(item, given[1], use.budget), given[0], use.budget), {},
            use.budget);
    if (seen.size() > kept.size()) kept.push_back(item);
  }
  return {std::move(kept), Sequence::iterator};
}

Value int_filter(const Use& use) {
  const Value fallback = use.bind({"default"})[0];
  if (use.subject.is_integer() || use.subject.is_undefined()) return use.subject.as_integer();
  const std::string text(strip(use.text()));
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size())
    return fallback.is_undefined() ? int64_t{0} : fallback;
  if (!std::isfinite(number) || std::abs(number) > 9e15) refuse("a number is too large for int");
  return static_cast<int64_t>(number);
}

Value indent_filter(const Use& use) {
  const List given = use.bind({"width", "first", "blank"});
  const std::string indent = given[0].is_undefined() ? "    " : indent_of(given[0], use.budget);
  std::string result;
  bool is_first = true;
  for (const std::string_view line : split(use.subject.as_text(), "\n", -1)) {
    use.budget.spend(1);
    if (!is_first) result += '\n';
    if (is_first ? given[1].is_true() : !line.empty() || given[2].is_true())
      append_text(result, indent, use.budget);
    append_text(result, line, use.budget);
    is_first = false;
  }
  return result;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments,
                   Budget& budget) {
  static const std::map<std::string_view, Value (*)(const Use&)> filters{
      {"capitalize", method_filter}, {"count", length_filter},      {"d", default_filter},
      {"default", default_filter},   {"dictsort", dictsort_filter}, {"first", end_filter},
      {"indent", indent_filter},     {"int", int_filter},           {"items", items_filter},
      {"join", join_filter},         {"last", end_filter},          {"length", length_filter},
      {"list", list_filter},         {"lower", method_filter},      {"map", map_filter},
      {"reject", select_filter},     {"rejectattr", select_filter}, {"replace", method_filter},
      {"reverse", reverse_filter},   {"safe", string_filter},       {"select", select_filter},
      {"selectattr", select_filter}, {"sort", sort_filter},         {"string", string_filter},
      {"tojson", json_filter},       {"trim", method_filter},       {"unique", unique_filter},
      {"upper", method_filter}};
  const auto found = filters.find(name);
  if (found == filters.end()) refuse("the filter ", name.substr(0, 40), " is not supported");
  budget.spend(4 + arguments.positional.size() + arguments.named.size());
  return found->second({name, subject, arguments, budget});
}

}  // namespace conclave::jinja
