#include "core/util/home.h"

#include <glob.h>

#include <filesystem>

#include "core/util/text.h"

namespace conclave {
namespace {

bool exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

std::string in_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::string user = path.substr(0, path.find('/'));
  glob_t found{};
  glob(user.c_str(), GLOB_TILDE | GLOB_NOCHECK, nullptr, &found);
  const std::string home = found.gl_pathc == 1 ? found.gl_pathv[0] : user;
  globfree(&found);
  return home.starts_with('/') ? home + path.substr(user.size()) : path;
}

}  // namespace

std::string expand_home(const std::string& path) {
  const std::string expanded = in_home(path);
  return expanded != path && exists(path) && !exists(expanded) ? path : expanded;
}

std::string home_warning(const std::string& path) {
  const std::string expanded = in_home(path);
  if (expanded == path || !exists(path)) return "";
  const std::string literal = std::filesystem::absolute(path).string();
  return exists(expanded) ? concat(path, " is ", expanded, ", but there is also ", literal,
                                   ". Write ./", path, " for that one")
                          : concat(path, " would be ", expanded, ", but only ", literal,
                                   " exists, so that is taken. Move it, or write ./", path);
}

}  // namespace conclave
