#pragma once

#include "core/config.h"
#include "launch/config/settings.h"

namespace conclave {

// Gives the settings their types, fills in the defaults and checks that they fit together.
// A fault is an InputError that names the key and where it was set.
Config resolve(const Settings& settings);

// Where a run's weights come from. Each kind leaves more of the model open than the one before.
enum class Origin : std::uint8_t {
  same_run,    // nothing
  checkpoint,  // how many experts a token visits, and how positions are seen
  imported,    // what only training uses: router noise, and the counts of the step before
  dense,       // the experts' number, and how they are chosen
};

// Sets those keys that describe the model of `base` and that the user has left out.
// `source` says where `base` came from.
void inherit_model(Settings& settings, const Config& base, const std::string& source,
                   Origin origin);

// Refuses a configuration whose model contradicts that of `base`, naming the key.
void check_same_model(const Config& config, const Config& base, const std::string& source,
                      Origin origin);

// "90", "45s", "30m", "4h", "1d" or "1h30m", in seconds.
double parse_duration(const std::string& text, const std::string& option);

}  // namespace conclave
