#include "core/chat/date.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>

namespace conclave {
namespace {

std::chrono::year_month_day day_of(std::string_view date) {
  const auto number = [&](size_t at, size_t size) {
    return std::stoi(std::string(date.substr(at, size)));
  };
  return std::chrono::year(number(0, 4)) / number(5, 2) / number(8, 2);
}

std::string format_time(const std::tm& time, const std::string& format) {
  std::array<char, 4096> text{};
  return {text.data(), std::strftime(text.data(), text.size(), format.c_str(), &time)};
}

}  // namespace

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm time{};
  localtime_r(&now, &time);
  return format_time(time, "%Y-%m-%d");
}

bool is_date(std::string_view text) {
  const auto fits = [](char c, char form) { return form == '-' ? c == '-' : c >= '0' && c <= '9'; };
  return std::ranges::equal(text, std::string_view("0000-00-00"), fits) &&
         !text.starts_with("0000") && day_of(text).ok();
}

std::string format_date(std::string_view date, const std::string& format) {
  const std::time_t midnight =
      std::chrono::sys_seconds(std::chrono::sys_days(day_of(date))).time_since_epoch().count();
  std::tm time{};
  gmtime_r(&midnight, &time);
  // Python fills these in itself, for a time with no zone. %s would depend on the host's zone.
  std::string plain;
  for (size_t i = 0; i < format.size(); ++i) {
    const std::string piece = format.substr(i, format[i] == '%' ? 2 : 1);
    i += piece.size() - 1;
    if (piece == "%z" || piece == "%Z") continue;
    plain += piece == "%f" ? "000000" : piece == "%s" ? std::to_string(midnight) : piece;
  }
  return format_time(time, plain);
}

}  // namespace conclave
