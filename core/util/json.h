#pragma once

// Include this header, never nlohmann's own. The library only asserts that a key exists when a
// const object is indexed, so its assertions are made to throw, and bad input cannot crash a
// reader.

namespace conclave {
[[noreturn]] inline void fail_json_assertion();
}

#define JSON_ASSERT(condition) ((condition) ? void() : conclave::fail_json_assertion())

#include <nlohmann/json.hpp>

#include "core/util/error.h"
#include "core/util/files.h"

namespace conclave {

inline void fail_json_assertion() {
  throw nlohmann::json::out_of_range::create(403, "a required key or item is missing", nullptr);
}

// JSON that keeps its keys in insertion order, for output.
using Json = nlohmann::ordered_json;

// Serialises to one line, with numbers at full precision. NaN and infinity become null. If it holds
// one of Unicode's other line breaks, at which some readers split, it is written in ASCII.
inline std::string to_line(const Json& value, bool in_ascii = false) {
  const std::string line = value.dump(-1, ' ', in_ascii, Json::error_handler_t::replace);
  const auto has = [&](const char* mark) { return line.find(mark) != std::string::npos; };
  return has("\xc2\x85") || has("\u2028") || has("\u2029") ? to_line(value, true) : line;
}

// Returns use(the parsed text). Bad syntax, a missing key or a wrong type is an InputError that
// names `source`. Nesting is limited, because copying and printing a value recurse.
template <class Parsed = nlohmann::json, class Use>
auto with_json(std::string_view text, const std::string& source, Use use) try {
  constexpr int deepest = 64;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    } else if ((text[i] == '[' || text[i] == '{') && ++depth > deepest) {
      reject(source, ": this JSON is nested more than ", deepest, " levels deep");
    }
  }
  const Parsed parsed = Parsed::parse(text);
  return use(parsed);
} catch (const nlohmann::json::exception& error) {
  const std::string_view message = error.what();
  reject(source, ": this JSON is damaged, or not what was expected:",
         message.substr(message.find(']') + 1, 200));
}

constexpr int64_t largest_json_file = int64_t{256} << 20;

template <class Parsed = nlohmann::json, class Use>
auto with_json_file(const Path& path, Use use) {
  return with_json<Parsed>(read_file(path, largest_json_file), path.string(), use);
}

// Reads an integer in [0, 2^62], or throws. The library's get() would silently round or wrap.
template <class Parsed>
int64_t whole_number(const Parsed& value) {
  if (!value.is_number_unsigned() || value.template get<uint64_t>() > uint64_t{1} << 62) {
    throw nlohmann::json::type_error::create(
        302, "expected a whole number, but found " + value.dump().substr(0, 40), nullptr);
  }
  return value.template get<int64_t>();
}

template <class Parsed>
std::vector<int64_t> whole_numbers(const Parsed& list) {
  std::vector<int64_t> numbers;
  for (const Parsed& value : list) numbers.push_back(whole_number(value));
  return numbers;
}

}  // namespace conclave
