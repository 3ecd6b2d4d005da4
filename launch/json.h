#pragma once

#include <nlohmann/json.hpp>

namespace conclave {

using Json = nlohmann::ordered_json;

// One line, with numbers at full precision. A number that is not finite becomes null.
inline std::string to_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace conclave
