#include "launch/job/installation.h"

#include <algorithm>

#include "core/util/text.h"
#include "launch/job/log.h"

namespace conclave {

Path this_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

Path installation() { return this_program().parent_path().parent_path(); }

Path shipped_configs() {
  return std::filesystem::weakly_canonical(installation() / "share/conclave/configs");
}

std::vector<std::string> shipped_config_names() {
  const Path folder = shipped_configs();
  std::vector<std::string> names;
  std::error_code ignored;  // the program may have been copied without them
  for (const Path& file : std::filesystem::recursive_directory_iterator(folder, ignored)) {
    if (file.extension() == ".yaml")
      names.push_back(file.lexically_relative(folder).replace_extension());
  }
  std::ranges::sort(names);
  return names;
}

Path config_file(const Path& own, const std::string& name) {
  std::error_code error;
  const auto type = std::filesystem::status(own, error).type();
  if (type != std::filesystem::file_type::not_found &&
      type != std::filesystem::file_type::directory)
    return own;
  const std::string wanted = lower_case(name);
  std::string list;
  for (const std::string& shipped : shipped_config_names()) {
    const std::string file = shipped + ".yaml";
    if (wanted == shipped || wanted == file || wanted == "configs/" + file) {
      log::info("using the shipped " + (shipped_configs() / file).string());
      return shipped_configs() / file;
    }
    list += (list.empty() ? "" : ", ") + shipped;
  }
  if (error && name.find_first_of("./") == std::string::npos)
    log::info("the shipped configurations are " + list);
  return own;
}

}  // namespace conclave
