#pragma once

#include <cstdint>
#include <sstream>
#include <string>

namespace conclave {

// Joins its arguments with operator<<. It is an object, not a function, so that argument-dependent
// lookup cannot prefer nlohmann's concat.
inline constexpr auto concat = [](const auto&... parts) -> std::string {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
};

std::string fixed(double value, int decimals);  // 3.14
std::string with_commas(int64_t value);         // 158,604,800
std::string as_duration(double seconds);        // 1h02m, 3m05s, 12s
std::string as_bytes(int64_t count);            // 512 B, 3.1 GiB
std::string plural(int64_t count, const std::string& noun);
std::string lower_case(std::string text);
std::string zero_padded(int64_t value, int digits);
std::string_view without_bom(std::string_view text);

// The Levenshtein distance.
int edit_distance(const std::string& from, const std::string& to);

}  // namespace conclave
