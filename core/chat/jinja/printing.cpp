#include "core/chat/jinja/printing.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/chat/jinja/strings.h"

namespace conclave::jinja {
namespace {

void append_repr(std::string& output, const Value& value, Budget& budget) {
  budget.spend(2);
  const auto put = [&](std::string_view text) { append_text(output, text, budget); };
  if (value.text()) return put(quoted_string(*value.text()));
  if (value.is_undefined()) return put("Undefined");
  if (value.is_none()) return put("None");
  if (value.get<bool>()) return put(value.is_true() ? "True" : "False");
  if (value.is_integer()) return put(std::to_string(value.as_integer()));
  if (value.is_number()) return put(float_text(value.as_number()));
  const char* separator = "";
  if (value.dict()) {
    put("{");
    for (const auto& [key, item] : *value.dict()) {
      put(std::exchange(separator, ", "));
      append_repr(output, key, budget);
      put(": ");
      append_repr(output, item, budget);
    }
    return put("}");
  }
  if (!value.list() || value.sequence() == Sequence::iterator)
    refuse("cannot print ", value.describe());
  const bool is_tuple = value.sequence() == Sequence::tuple;
  put(is_tuple ? "(" : "[");
  for (const Value& item : *value.list()) {
    put(std::exchange(separator, ", "));
    append_repr(output, item, budget);
  }
  put(!is_tuple ? "]" : value.list()->size() == 1 ? ",)" : ")");
}

struct JsonWriter {
  const JsonStyle& style;
  Budget& budget;
  std::string output;

  void put(std::string_view text) { append_text(output, text, budget); }

  void start_line(int level) {
    if (!style.indent) return;
    put("\n");
    budget.spend(level);
    for (int i = 0; i < level; ++i) put(*style.indent);
  }

  [[nodiscard]] std::string scalar(const Value& value) const {
    if (value.text()) return json_string(*value.text(), style.is_ascii_only);
    if (value.is_none()) return "null";
    if (value.get<bool>()) return value.is_true() ? "true" : "false";
    if (value.is_integer()) return std::to_string(value.as_integer());
    if (!value.is_number()) refuse("cannot write ", value.describe(), " as JSON");
    const double number = value.as_number();
    if (std::isfinite(number)) return float_text(number);
    return std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
  }

  void write_dict(Dict entries, int level) {
    if (style.sorts_keys) {
      std::ranges::stable_sort(entries, [&](const auto& left, const auto& right) {
        return is_less(left.first, right.first, budget);
      });
    }
    put("{");
    for (size_t i = 0; i < entries.size(); ++i) {
      const auto& [key, item] = entries[i];
      if (i > 0) put(style.item_separator);
      start_line(level + 1);
      put(key.text() ? scalar(key) : json_string(scalar(key), false));
      put(style.key_separator);
      write(item, level + 1);
    }
    if (!entries.empty()) start_line(level);
    put("}");
  }

  void write(const Value& value, int level) {
    budget.spend(2);
    if (value.dict()) return write_dict(*value.dict(), level);
    if (!value.list() || value.sequence() == Sequence::iterator) return put(scalar(value));
    const List& items = *value.list();
    put("[");
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) put(style.item_separator);
      start_line(level + 1);
      write(items[i], level + 1);
    }
    if (!items.empty()) start_line(level);
    put("]");
  }
};

}  // namespace

void append_text(std::string& output, std::string_view text, Budget& budget) {
  budget.spend_on_text(text.size());
  check_text_size(output.size() + text.size());
  output += text;
}

std::string to_text(const Value& value, Budget& budget) {
  std::string output;
  if (value.text()) {
    append_text(output, *value.text(), budget);
  } else if (!value.is_undefined()) {
    append_repr(output, value, budget);
  }
  return output;
}

std::string to_json_text(const Value& value, const JsonStyle& style, Budget& budget) {
  JsonWriter writer{style, budget, ""};
  writer.write(value, 0);
  return std::move(writer.output);
}

}  // namespace conclave::jinja
