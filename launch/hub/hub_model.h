#pragma once

#include "core/util/files.h"
#include "launch/job/job.h"

namespace conclave {

// Whether this has the form OWNER/NAME or OWNER/NAME@REVISION. If OWNER is a folder here, the name
// is taken for a mistyped path instead.
bool is_hub_model_name(const std::string& name);

enum class HubFiles : std::uint8_t { settings, everything };  // settings: all but the weights

// Collective. Returns this rank's snapshot folder, which has the same commit on every rank. On the
// leader, `check` is called with the path of config.json before any weights are fetched, and throws
// an InputError for a model that Conclave cannot use. It must not communicate.
Path fetch_hub_model(const Job& job, const std::string& name, HubFiles files,
                     const std::function<void(const Path& config)>& check);

}  // namespace conclave
