#include "core/data/text/json_line.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "core/tokenizer/unicode.h"
#include "core/util/characters.h"
#include "core/util/error.h"

namespace conclave {
namespace {

constexpr std::string_view escape_letters = "\"\\/bfnrt";
constexpr std::string_view escape_values = "\"\\/\b\f\n\r\t";

// The value of the \uXXXX that starts the text, or -1.
int32_t code_unit(std::string_view text) {
  if (text.size() < 6 || !text.starts_with("\\u")) return -1;
  uint16_t unit = 0;
  return std::from_chars(text.data() + 2, text.data() + 6, unit, 16).ptr == text.data() + 6 ? unit
                                                                                            : -1;
}

bool is_surrogate_pair(int32_t high, int32_t low) {
  return (high & ~0x3ff) == 0xd800 && (low & ~0x3ff) == 0xdc00;
}

// A syntax error throws an InputError, and leaves offset() at the position of the error.
class Scanner {
 public:
  Scanner(std::string_view line, std::string_view field_name) : line_(line), name_(field_name) {}

  [[nodiscard]] size_t offset() const { return at_; }

  JsonLine scan() {
    if (const size_t bad = find_invalid_utf8(line_); bad != std::string_view::npos) {
      at_ = bad;
      reject("this is not UTF-8; save the file as UTF-8");
    }
    if (peek() == '[') reject("this is a JSON array, but each row must be one object");
    if (peek() != '{') expected("the { that starts an object");
    JsonLine found;
    do {
      const bool is_wanted = !is_object_.empty() && is_object_.back() && key_is_wanted();
      const bool is_string = peek() == '"';
      if (is_wanted) {
        found.has_field = peek() != 'n';
        found.field = is_string ? string() : std::string_view();
      }
      if ((is_wanted && is_string) || !value_opens()) end_value();
    } while (!is_object_.empty());
    if (peek() == ',') reject("a trailing comma after the object");
    if (peek() == '{' && line_[at_ - 1] != '\r')
      reject("a second object; each needs a line of its own");
    if (at_ < line_.size()) expected("the end of the line");
    return found;
  }

 private:
  // The next character that is not white space, or zero at the end.
  char peek() {
    while (take(' ') || take('\t') || take('\r') || take('\n')) continue;
    return at_ < line_.size() ? line_[at_] : '\0';
  }

  bool take(char wanted) {
    const bool is_next = at_ < line_.size() && line_[at_] == wanted;
    at_ += is_next ? 1 : 0;
    return is_next;
  }

  bool take(std::string_view word) {
    const bool is_next = line_.substr(at_).starts_with(word);
    at_ += is_next ? word.size() : 0;
    return is_next;
  }

  [[noreturn]] void expected(const char* wanted) const {
    const std::string_view rest = line_.substr(at_);
    if (rest.empty()) reject("the line ends within its object; a document must be on one line");
    if (rest.starts_with("//") || rest.starts_with("/*") || rest.starts_with('#'))
      reject("a comment, which JSON does not allow");
    reject("expected ", wanted, ", but found ", describe_character(rest));
  }

  bool key_is_wanted() {
    if (peek() != '"') expected("a key in double quotes");
    const std::string_view key = string();
    if (peek() != ':') expected("a colon");
    ++at_;
    if (is_object_.size() > 1 || key.size() > 6 * name_.size()) return false;
    return key.find('\\') == std::string_view::npos ? key == name_ : unescape_json(key) == name_;
  }

  // Skips the opening bracket of a non-empty object or array and returns true. Skips any other
  // value entirely and returns false.
  bool value_opens() {
    const char first = peek();
    if (first == '{' || first == '[') {
      ++at_;
      peek();
      if (take(first == '{' ? '}' : ']')) return false;
      is_object_.push_back(first == '{');
      return true;
    }
    constexpr std::array<std::string_view, 6> words{"true", "false",    "null",
                                                    "NaN",  "Infinity", "-Infinity"};
    if (first == '"') {
      string();
    } else if (std::ranges::none_of(words, [&](std::string_view word) { return take(word); })) {
      number();
    }
    return false;
  }

  // Skips closing brackets, and then the comma before the next member.
  void end_value() {
    for (; !is_object_.empty(); is_object_.pop_back()) {
      const char closing = is_object_.back() ? '}' : ']';
      if (peek() == ',') {
        const size_t comma = at_++;
        if (peek() != closing) return;
        at_ = comma;
        reject("a trailing comma before ", closing);
      }
      if (!take(closing)) expected(closing == '}' ? "a comma or }" : "a comma or ]");
    }
  }

  void digits(const char* wanted) {
    const size_t first = at_;
    while (at_ < line_.size() && line_[at_] >= '0' && line_[at_] <= '9') ++at_;
    if (at_ == first) expected(wanted);
  }

  void number() {
    const bool is_negative = take('-');
    if (!take('0')) digits(is_negative ? "a digit" : "a value");
    if (take('.')) digits("a digit");
    if (take('e') || take('E')) {
      if (!take('+')) take('-');
      digits("a digit");
    }
  }

  std::string_view string() {
    const auto is_special = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
    for (const size_t first = ++at_;; at_ += 2) {
      at_ = std::find_if(line_.begin() + at_, line_.end(), is_special) - line_.begin();
      const std::string_view rest = line_.substr(at_);
      if (take('"')) return line_.substr(first, at_ - 1 - first);
      if (rest.size() < 2) reject("the line ends within a string; write a line break as \\n");
      if (rest[0] != '\\')
        reject("a string holds ", describe_character(rest), " that is not escaped");
      if (escape_letters.find(rest[1]) == std::string_view::npos && code_unit(rest) < 0)
        reject("this backslash starts no escape; write it as \\\\");
    }
  }

  std::string_view line_;
  std::string_view name_;
  size_t at_ = 0;
  std::vector<bool> is_object_;  // for each open bracket: true for {, false for [
};

}  // namespace

JsonLine scan_json_line(std::string_view line, std::string_view field_name) {
  Scanner scanner(line, field_name);
  try {
    return scanner.scan();
  } catch (const InputError& error) {
    return {.fault = error.what(), .fault_offset = scanner.offset()};
  }
}

std::string unescape_json(std::string_view field) {
  std::string text;
  text.reserve(field.size());
  for (size_t slash = 0; (slash = field.find('\\')) != std::string_view::npos;) {
    text += field.substr(0, slash);
    field.remove_prefix(slash);
    int32_t code = code_unit(field);
    if (code < 0) {
      text += escape_values[escape_letters.find(field[1])];
      field.remove_prefix(2);
      continue;
    }
    field.remove_prefix(6);
    if (const int32_t low = code_unit(field); is_surrogate_pair(code, low)) {
      code = 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff);
      field.remove_prefix(6);
    }
    std::array<uint8_t, 4> bytes{};
    const auto count =
        utf8proc_encode_char(utf8proc_codepoint_valid(code) ? code : 0xfffd, bytes.data());
    text.append(bytes.begin(), bytes.begin() + count);
  }
  text += field;
  return text;
}

std::string to_standard_json(std::string_view line) {
  std::string json;
  json.reserve(line.size());
  for (bool in_string = false; !line.empty();) {
    size_t size = 1;
    const char* replacement = nullptr;
    if (line[0] == '"') {
      in_string = !in_string;
    } else if (line[0] == '\\') {
      const int32_t code = code_unit(line);
      size = code < 0 ? 2 : 6;
      if (is_surrogate_pair(code, code_unit(line.substr(size)))) {
        size = 12;
      } else if (code >= 0 && !utf8proc_codepoint_valid(code)) {
        replacement = "\\ufffd";
      }
    } else if (in_string) {
      size =
          std::ranges::find_if(line, [](char c) { return c == '"' || c == '\\'; }) - line.begin();
    } else if (const size_t word = line.find_first_of("{}[],: \t\r\n"); word > 0) {
      size = word;
      const std::string value(line.substr(0, size));
      if (!std::isfinite(std::strtod(value.c_str(), nullptr))) replacement = "null";
    }
    json += replacement ? replacement : line.substr(0, size);
    line.remove_prefix(size);
  }
  return json;
}

}  // namespace conclave
