#pragma once

// The filters, tests and methods. Each function refuses a name that it does not know.

#include "core/chat/jinja/value.h"

namespace conclave::jinja {

struct Arguments {
  List positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // Returns a value for each of `parameters`, which is undefined if it was not given. An argument
  // that is left over is refused in the name of `callee`.
  [[nodiscard]] List bind(std::string_view callee,
                          const std::vector<std::string_view>& parameters) const;
};

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments,
                   Budget& budget);

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments,
                Budget& budget);

bool has_method(const Value& subject, std::string_view name);
Value call_method(std::string_view name, const Value& subject, const Arguments& arguments,
                  Budget& budget);

}  // namespace conclave::jinja
