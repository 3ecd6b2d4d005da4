#pragma once

// Settings that are allowed, but seldom meant. Each string is one warning.

#include "core/config.h"
#include "launch/config/settings.h"

namespace conclave {

// Keys with no value, and paths that name two places. `config` is what the settings resolved to.
std::vector<std::string> warnings_about_settings(const Settings& settings, const Config& config);

// A warm-up that leaves the decay less room than it asks for.
std::vector<std::string> warnings_about_schedule(const Config& config);

}  // namespace conclave
