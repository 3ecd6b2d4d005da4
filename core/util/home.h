#pragma once

#include <string>

namespace conclave {

// Puts the home folder in place of a leading ~ or ~user, as a shell does. The path stays as it is
// if it exists only as written, below a folder that is really named ~.
std::string expand_home(const std::string& path);

// Names both places if such a path exists as written, and says which one is taken. Otherwise empty.
std::string home_warning(const std::string& path);

}  // namespace conclave
