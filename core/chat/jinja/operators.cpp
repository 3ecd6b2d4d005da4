#include "core/chat/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "core/chat/jinja/builtins.h"
#include "core/chat/jinja/printing.h"
#include "core/chat/jinja/strings.h"

namespace conclave::jinja {
namespace {

int64_t on_integers(std::string_view name, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflows = false;
  if (name == "+") {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (name == "-") {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (name == "*") {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (left == INT64_MIN && right == -1) {
    overflows = true;
  } else {
    const bool rounds_down = left % right != 0 && (left < 0) != (right < 0);
    result = name == "%" ? left % right + (rounds_down ? right : 0)
                         : left / right - (rounds_down ? 1 : 0);
  }
  if (overflows) refuse("an integer needs more than 64 bits");
  return result;
}

Value on_numbers(std::string_view name, const Value& left, const Value& right) {
  const double a = left.as_number();
  const double b = right.as_number();
  if (b == 0 && (name[0] == '/' || name == "%")) refuse("division by zero");
  if (name == "/") return a / b;
  if (left.is_integer() && right.is_integer())
    return on_integers(name, left.as_integer(), right.as_integer());
  if (name == "+") return a + b;
  if (name == "-") return a - b;
  if (name == "*") return a * b;
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return name == "%" ? rest : std::round((a - rest) / b);
}

Value repeated(const Value& value, int64_t times, Budget& budget) {
  std::string text;
  List items;
  for (int64_t i = 0; i < times && value.is_true() && items.size() <= largest_list; ++i) {
    budget.spend(value.text() ? 1 : 1 + value.list()->size());
    if (value.text()) append_text(text, *value.text(), budget);
    if (value.list()) items.insert(items.end(), value.list()->begin(), value.list()->end());
  }
  return value.text() ? Value(std::move(text)) : Value(std::move(items), value.sequence());
}

bool contains(const Value& whole, const Value& part, Budget& budget) {
  if (whole.text()) {
    budget.spend_on_text(whole.text()->size());
    return find_text(*whole.text(), part.as_text()) != std::string::npos;
  }
  if (whole.dict()) return find_key(*whole.dict(), part, budget) != nullptr;
  if (whole.is_undefined()) return false;
  if (!whole.list()) refuse("cannot look for ", part.describe(), " in ", whole.describe());
  return std::ranges::any_of(*whole.list(),
                             [&](const Value& item) { return are_equal(item, part, budget); });
}

Value field_of_loop(const Loop& loop, std::string_view name) {
  const List& items = *loop.items.list();
  const int64_t later = std::ssize(items) - loop.index - 1;
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return later == 0;
  if (name == "length") return std::ssize(items);
  if (name == "revindex0") return later;
  if (name == "revindex") return later + 1;
  if (name == "previtem") return loop.index > 0 ? items[loop.index - 1] : Value();
  if (name == "nextitem") return later > 0 ? items[loop.index + 1] : Value();
  if (name.starts_with("depth")) refuse("loop.", name, " is not supported");
  return {};
}

// A text's characters start at these offsets, and the last one is its size.
std::vector<uint32_t> character_offsets(std::string_view text, Budget& budget) {
  budget.spend(text.size() / 4);
  std::vector<uint32_t> offsets{0};
  while (offsets.back() < text.size())
    offsets.push_back(offsets.back() + first_character(text.substr(offsets.back())).size());
  return offsets;
}

Value at_index(const Value& subject, int64_t index, Budget& budget) {
  std::vector<uint32_t> offsets;
  if (subject.text()) offsets = character_offsets(*subject.text(), budget);
  const int64_t size = subject.text() ? std::ssize(offsets) - 1 : std::ssize(*subject.list());
  if (index < 0) index += size;
  if (index < 0 || index >= size) return {};
  if (subject.list()) return (*subject.list())[index];
  return subject.text()->substr(offsets[index], offsets[index + 1] - offsets[index]);
}

}  // namespace

Value calculate(std::string_view name, const Value& left, const Value& right, Budget& budget) {
  if (name == "**") refuse("the operator ** is not supported");
  if (name == "~" || (name == "+" && left.text() && right.text())) {
    std::string text = to_text(left, budget);
    append_text(text, right.text() ? std::string_view(*right.text()) : to_text(right, budget),
                budget);
    return text;
  }
  if (left.is_number() && right.is_number()) return on_numbers(name, left, right);
  if (name == "+" && left.list() && right.list() && left.sequence() == right.sequence()) {
    budget.spend(left.list()->size() + right.list()->size());
    List items = *left.list();
    items.insert(items.end(), right.list()->begin(), right.list()->end());
    return {std::move(items), left.sequence()};
  }
  if (name == "*" && (left.text() || left.list()))
    return repeated(left, right.as_integer(), budget);
  if (name == "*" && (right.text() || right.list()))
    return repeated(right, left.as_integer(), budget);
  if (name == "%" && left.text()) refuse("formatting a string with % is not supported");
  refuse("cannot apply ", name, " to ", left.describe(), " and ", right.describe());
}

bool compare(std::string_view name, const Value& left, const Value& right, Budget& budget) {
  if (name == "==" || name == "!=") return are_equal(left, right, budget) == (name == "==");
  if (name.ends_with("in")) return contains(right, left, budget) == (name == "in");
  const bool is_before = name[0] == '<';
  return is_less(is_before ? left : right, is_before ? right : left, budget) ||
         (name.ends_with('=') && are_equal(left, right, budget));
}

Value look_up(const Value& subject, const Value& key, bool is_attribute, Budget& budget) {
  if (subject.is_undefined())
    refuse("cannot take ", to_text(key, budget).substr(0, 40), " from ", subject.describe());
  const bool is_method = key.text() && has_method(subject, *key.text());
  if (subject.dict() && !(is_attribute && is_method)) {
    if (const Value* found = find_key(*subject.dict(), key, budget)) return *found;
  }
  if (is_method) return Callable{};
  if (key.is_integer() && (subject.list() || subject.text()))
    return at_index(subject, key.as_integer(), budget);
  if (!key.text()) return {};
  if (subject.loop()) return field_of_loop(*subject.loop(), *key.text());
  if (Namespace* const* fields = subject.get<Namespace*>()) {
    budget.spend_on_text(key.text()->size());
    if (const auto found = (*fields)->find(*key.text()); found != (*fields)->end())
      return found->second;
  }
  return {};
}

Value slice(const Value& subject, const Value& start, const Value& stop, const Value& step,
            Budget& budget) {
  if (!subject.text() && !subject.list()) refuse("cannot slice ", subject.describe());
  std::vector<uint32_t> offsets;
  if (subject.text()) offsets = character_offsets(*subject.text(), budget);
  const int64_t size = subject.text() ? std::ssize(offsets) - 1 : std::ssize(*subject.list());
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  if (stride == 0) refuse("the step of a slice is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool is_low) {
    if (given.is_none()) return is_low ? lowest : lowest + size;
    const int64_t index = given.as_integer();
    return std::clamp(index < 0 ? index + size : index, lowest, lowest + size);
  };
  const int64_t end = bound(stop, stride < 0);
  std::string text;
  List items;
  for (int64_t i = bound(start, stride > 0); stride > 0 ? i < end : i > end; i += stride) {
    if (subject.text()) text.append(*subject.text(), offsets[i], offsets[i + 1] - offsets[i]);
    if (subject.list()) items.push_back((*subject.list())[i]);
  }
  budget.spend(items.size());
  return subject.text() ? Value(std::move(text)) : Value(std::move(items), subject.sequence());
}

}  // namespace conclave::jinja
