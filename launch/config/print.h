#pragma once

#include <string>

#include "core/config.h"

namespace conclave {

// Every key with its value. Both forms read back as the same configuration.
std::string to_json(const Config& config);
std::string to_yaml(const Config& config);

// One key's value, as to_yaml writes it.
std::string value_as_yaml(const Config& config, const std::string& key);

}  // namespace conclave
