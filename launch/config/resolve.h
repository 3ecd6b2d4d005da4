#pragma once

#include "core/config.h"
#include "launch/config/settings.h"

namespace conclave {

// Gives the settings their types, fills in the defaults and checks that they fit together.
// A fault is an InputError that names the key and where it was set.
Config resolve(const Settings& settings);

// Where a run's weights come from. Each comment says which of the model's keys may then differ from
// the source's, beside those of the lines above it.
enum class Origin : std::uint8_t {
  same_run,    // none
  checkpoint,  // the experts per token, and RoPE's base and context length
  imported,    // those that only training uses: router noise and moe.balance_counts
  dense,       // the number of experts, and how they are chosen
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
