#include "core/chat/jinja/value.h"

#include <algorithm>

#include "core/chat/jinja/strings.h"

namespace conclave::jinja {

Value::Value(std::string text) {
  check_text_size(text.size());
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(List items, Sequence kind) : sequence_(kind) {
  if (items.size() > largest_list) refuse("a list has more than ", largest_list, " items");
  for (const Value& item : items) note_inner(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict entries) {
  for (const auto& [key, value] : entries) {
    note_inner(key);
    note_inner(value);
  }
  data_ = std::make_shared<const Dict>(std::move(entries));
}

Value::Value(Loop loop) {
  note_inner(loop.items);
  data_ = std::make_shared<const Loop>(std::move(loop));
}

void Value::note_inner(const Value& inner) {
  depth_ = std::max(depth_, inner.depth_ + 1);
  if (depth_ > deepest_value) refuse("a value is nested more than ", deepest_value, " levels deep");
}

bool Value::is_true() const {
  if (is_number()) return as_number() != 0;
  if (text()) return !text()->empty();
  if (list()) return !list()->empty() || sequence_ == Sequence::iterator;
  if (dict()) return !dict()->empty();
  return !is_undefined() && !is_none();
}

int64_t Value::as_integer() const {
  if (!is_integer()) refuse("expected an integer, but found ", describe());
  return get<bool>() ? int64_t{*get<bool>()} : *get<int64_t>();
}

double Value::as_number() const {
  if (!is_number()) refuse("expected a number, but found ", describe());
  return get<double>() ? *get<double>() : static_cast<double>(as_integer());
}

const std::string& Value::as_text() const {
  if (!text()) refuse("expected a string, but found ", describe());
  return *text();
}

std::string Value::describe() const {
  if (const auto* undefined = get<Undefined>())
    return undefined->name.empty() ? "an undefined value" : concat("undefined ", undefined->name);
  if (is_none()) return "none";
  if (get<bool>()) return "a boolean";
  if (is_number()) return is_integer() ? "an integer" : "a float";
  if (text()) return "a string";
  if (list()) return sequence_ == Sequence::iterator ? "an iterator" : "a list";
  if (dict()) return "a mapping";
  if (loop()) return "a loop";
  return get<Callable>() ? "a function" : "a namespace";
}

bool are_equal(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.text() && right.text()) {
    budget.spend_on_text(std::min(left.text()->size(), right.text()->size()));
    return *left.text() == *right.text();
  }
  if (left.is_integer() && right.is_integer()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() == right.as_number();
  if (left.list() && right.list()) {
    const auto same = [&](const Value& a, const Value& b) { return are_equal(a, b, budget); };
    return left.sequence() == right.sequence() &&
           std::ranges::equal(*left.list(), *right.list(), same);
  }
  if (left.dict() && right.dict()) {
    const auto is_shared = [&](const auto& entry) {
      const Value* other = find_key(*right.dict(), entry.first, budget);
      return other != nullptr && are_equal(entry.second, *other, budget);
    };
    return left.dict()->size() == right.dict()->size() &&
           std::ranges::all_of(*left.dict(), is_shared);
  }
  if (left.get<Namespace*>() && right.get<Namespace*>())
    return *left.get<Namespace*>() == *right.get<Namespace*>();
  return (left.is_none() && right.is_none()) || (left.is_undefined() && right.is_undefined());
}

bool is_less(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.is_integer() && right.is_integer()) return left.as_integer() < right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() < right.as_number();
  if (!left.text() || !right.text())
    refuse("cannot order ", left.describe(), " and ", right.describe());
  budget.spend_on_text(std::min(left.text()->size(), right.text()->size()));
  return *left.text() < *right.text();
}

const Value* find_key(const Dict& dict, const Value& key, Budget& budget) {
  for (const auto& [own, value] : dict) {
    if (are_equal(own, key, budget)) return &value;
  }
  return nullptr;
}

void set_key(Dict& dict, const Value& key, const Value& value, Budget& budget) {
  for (auto& [own, held] : dict) {
    if (!are_equal(own, key, budget)) continue;
    held = value;
    return;
  }
  dict.emplace_back(key, value);
}

List items_of(const Value& value, Budget& budget) {
  List items;
  if (value.list()) {
    items = *value.list();
  } else if (value.dict()) {
    for (const auto& entry : *value.dict()) items.push_back(entry.first);
  } else if (value.text()) {
    budget.spend(4 * value.text()->size());
    for (std::string_view rest = *value.text(); !rest.empty();) {
      items.emplace_back(first_character(rest));
      rest.remove_prefix(items.back().text()->size());
    }
  } else if (!value.is_undefined()) {
    refuse("cannot loop over ", value.describe());
  }
  budget.spend(items.size());
  return items;
}

List pairs_of(const Dict& dict, Budget& budget) {
  budget.spend(4 * dict.size());
  List pairs;
  pairs.reserve(dict.size());
  for (const auto& [key, value] : dict) pairs.emplace_back(List{key, value}, Sequence::tuple);
  return pairs;
}

}  // namespace conclave::jinja
