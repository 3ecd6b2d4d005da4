#pragma once

#include <functional>

#include "core/chat/jinja/syntax.h"

namespace conclave::jinja {

// What a template is given.
struct Inputs {
  Namespace variables;
  std::function<std::string(const std::string& format)> strftime_now;
};

// Runs a parsed template, and returns its text. After a Fault, `line` is the line at fault.
std::string evaluate(const Body& body, const Inputs& inputs, Budget& budget, int& line);

}  // namespace conclave::jinja
