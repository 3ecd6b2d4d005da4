#pragma once

// Jinja's operators, with Python's results.

#include "core/chat/jinja/value.h"

namespace conclave::jinja {

// `name` is one of + - * / // % ~.
Value calculate(std::string_view name, const Value& left, const Value& right, Budget& budget);

// `name` is one of == != < <= > >=, "in" or "not in".
bool compare(std::string_view name, const Value& left, const Value& right, Budget& budget);

// subject[key], or subject.key with `is_attribute`, which prefers a method to an item.
Value look_up(const Value& subject, const Value& key, bool is_attribute, Budget& budget);

// subject[start:stop:step], where any of the three may be none.
Value slice(const Value& subject, const Value& start, const Value& stop, const Value& step,
            Budget& budget);

}  // namespace conclave::jinja
