#pragma once

#include <string>

namespace conclave {

// Expands a leading ~ or ~user, as a shell does. The path is left unchanged if only the unexpanded
// form exists, that is, below a folder that is literally named ~.
std::string expand_home(const std::string& path);

// If a path that starts with ~ exists unexpanded, returns a warning that names both locations and
// says which is used. Otherwise returns "".
std::string home_warning(const std::string& path);

}  // namespace conclave
