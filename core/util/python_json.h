#pragma once

#include <string>
#include <string_view>

namespace conclave {

// Python writes Infinity, -Infinity and NaN, which are not JSON. This gives them the form that
// transformers 5 does, as in {"__float__": "Infinity"}.
std::string without_bare_floats(std::string_view text);

}  // namespace conclave
