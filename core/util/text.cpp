#include "core/util/text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <numeric>
#include <vector>

namespace conclave {

std::string fixed(double value, int decimals) {
  return concat(std::fixed, std::setprecision(decimals), value);
}

std::string with_commas(int64_t value) {
  std::string digits = std::to_string(value);
  const int64_t first_digit = value < 0 ? 1 : 0;
  for (int64_t at = std::ssize(digits) - 3; at > first_digit; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string as_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  const auto two_digits = [](int64_t value) { return concat(value < 10 ? "0" : "", value); };
  if (whole >= 3600) return concat(whole / 3600, "h", two_digits(whole / 60 % 60), "m");
  if (whole >= 60) return concat(whole / 60, "m", two_digits(whole % 60), "s");
  return concat(whole, "s");
}

std::string as_bytes(int64_t count) {
  constexpr std::array units{" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  auto value = static_cast<double>(count);
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fixed(value, unit > 0 && value < 100 ? 1 : 0) + units[unit];
}

std::string plural(int64_t count, const std::string& noun) {
  return concat(with_commas(count), " ", noun, count == 1 ? "" : "s");
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::string zero_padded(int64_t value, int digits) {
  return concat(std::setfill('0'), std::setw(digits), value);
}

std::string_view without_bom(std::string_view text) {
  return text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

int edit_distance(const std::string& from, const std::string& to) {
  std::vector<int> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    int diagonal = row[0]++;
    for (size_t j = 1; j <= to.size(); ++j) {
      const int replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace conclave
