#pragma once

// Warnings about settings that are valid, but probably mistakes. Each string is one warning.

#include "core/config.h"
#include "launch/config/settings.h"

namespace conclave {

// Warns of blank values and of ambiguous ~ paths. `config` is what the settings resolved to.
std::vector<std::string> warnings_about_settings(const Settings& settings, const Config& config);

// Warns if the warm-up is longer than the run, or leaves too few steps for the learning rate decay.
std::vector<std::string> warnings_about_schedule(const Config& config);

}  // namespace conclave
