#include "core/chat/jinja/builtins.h"
#include "core/chat/jinja/operators.h"

namespace conclave::jinja {
namespace {

bool is_iterable(const Value& v) { return v.text() || v.list() || v.dict() || v.is_undefined(); }

const std::map<std::string_view, bool (*)(const Value&)>& tests_of_one_value() {
  static const std::map<std::string_view, bool (*)(const Value&)> tests{
      {"defined", [](const Value& v) { return !v.is_undefined(); }},
      {"undefined", [](const Value& v) { return v.is_undefined(); }},
      {"none", [](const Value& v) { return v.is_none(); }},
      {"boolean", [](const Value& v) { return v.get<bool>() != nullptr; }},
      {"true", [](const Value& v) { return v.get<bool>() && v.is_true(); }},
      {"false", [](const Value& v) { return v.get<bool>() && !v.is_true(); }},
      {"integer", [](const Value& v) { return v.get<int64_t>() != nullptr; }},
      {"float", [](const Value& v) { return v.get<double>() != nullptr; }},
      {"number", [](const Value& v) { return v.is_number(); }},
      {"string", [](const Value& v) { return v.text() != nullptr; }},
      {"mapping", [](const Value& v) { return v.dict() != nullptr; }},
      {"iterable", is_iterable},
      {"sequence",
       [](const Value& v) { return is_iterable(v) && v.sequence() != Sequence::iterator; }},
      {"even", [](const Value& v) { return v.as_integer() % 2 == 0; }},
      {"odd", [](const Value& v) { return v.as_integer() % 2 != 0; }}};
  return tests;
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments,
                Budget& budget) {
  static const std::map<std::string_view, std::string_view> comparisons{
      {"equalto", "=="}, {"eq", "=="}, {"==", "=="},         {"ne", "!="},
      {"!=", "!="},      {"lt", "<"},  {"lessthan", "<"},    {"<", "<"},
      {"le", "<="},      {"<=", "<="}, {"gt", ">"},          {">", ">"},
      {"ge", ">="},      {">=", ">="}, {"greaterthan", ">"}, {"in", "in"}};
  if (const auto found = tests_of_one_value().find(name); found != tests_of_one_value().end()) {
    std::ignore = arguments.bind(name, {});
    return found->second(subject);
  }
  if (name != "divisibleby" && !comparisons.contains(name))
    refuse("the test ", name.substr(0, 40), " is not supported");
  if (arguments.positional.empty()) refuse("the test ", name, " needs an argument");
  const Value other = arguments.bind(name, {"other"})[0];
  return name == "divisibleby" ? !calculate("%", subject, other, budget).is_true()
                               : compare(comparisons.at(name), subject, other, budget);
}

}  // namespace conclave::jinja
