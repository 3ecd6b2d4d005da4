#pragma once

// The files that come with the program. They are found from its own path, so that an installation
// can be moved. A build folder has the same layout.

#include "core/util/files.h"

namespace conclave {

Path this_program();

// The folder that has bin/ and share/.
Path installation();

Path shipped_configs();

// The names of the shipped YAML files, such as "quickstart" and "sweeps/muon", sorted.
std::vector<std::string> shipped_config_names();

// The file that a user means by `name`, which as a path is `own`. If that is no file, and `name` is
// NAME, NAME.yaml or configs/NAME.yaml of a shipped one, it is that one, and the log says so.
Path config_file(const Path& own, const std::string& name);

}  // namespace conclave
