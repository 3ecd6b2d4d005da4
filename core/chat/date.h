#pragma once

#include <string>
#include <string_view>

namespace conclave {

// YYYY-MM-DD, in local time.
std::string today();

// Whether `text` is a real date in that form.
bool is_date(std::string_view text);

// Formats the midnight that starts `date`, which must be one, as Python's strftime does.
std::string format_date(std::string_view date, const std::string& format);

}  // namespace conclave
