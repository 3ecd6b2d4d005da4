#pragma once

#include <optional>

#include "core/chat/jinja/value.h"

namespace conclave::jinja {

// Appends within the bounds on steps and size.
void append_text(std::string& output, std::string_view text, Budget& budget);

// Python's str. An undefined value gives nothing.
std::string to_text(const Value& value, Budget& budget);

// The arguments of Python's json.dumps.
struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool is_ascii_only = false;
  bool sorts_keys = false;
};

std::string to_json_text(const Value& value, const JsonStyle& style, Budget& budget);

}  // namespace conclave::jinja
