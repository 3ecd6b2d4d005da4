#include "core/data/input_files.h"

#include <glob.h>

#include <algorithm>

#include "core/data/shards.h"
#include "core/data/text_stream.h"
#include "core/util/error.h"
#include "core/util/text.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

std::vector<Path> matches_of(const std::string& path) {
  if (fs::exists(path)) return {path};
  if (fs::exists(path + ".idx")) return {path + ".idx"};  // how Megatron names a pair
  glob_t found{};
  glob(path.c_str(), GLOB_NOSORT | GLOB_BRACE | GLOB_TILDE, nullptr, &found);
  std::vector<Path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::ranges::sort(paths);
  return paths;
}

// A .json file that opens with a bracket on a line of its own is settings or a schema, say, and
// cannot be JSON Lines.
bool holds_no_documents(const Path& path) {
  if (TextStream::is_unknown_binary(path)) return true;
  if (lower_case(path.extension()) != ".json") return false;
  std::string head;
  TextStream(path).read(head, 1);
  const std::string line = head.substr(0, head.find_first_of("\r\n"));
  return line == "{" || line == "[";
}

void add(const Path& path, bool is_in_folder, InputFiles& files) {
  if (is_prepared(path)) {
    files.prepared.push_back(path);
  } else if (fs::is_directory(path)) {
    std::vector<Path> entries{fs::directory_iterator(path), {}};
    std::ranges::sort(entries);
    for (const Path& entry : entries) {
      if (!entry.filename().string().starts_with('.')) add(entry, true, files);
    }
  } else if (path.extension() == ".idx") {
    add(Path(path).replace_extension(".bin"), is_in_folder, files);
  } else if (TokenFile::is_one(path)) {
    // An .idx follows its .bin.
    if (files.token_files.empty() || files.token_files.back() != path)
      files.token_files.push_back(path);
  } else {
    (is_in_folder && holds_no_documents(path) ? files.skipped : files.documents).push_back(path);
  }
}

}  // namespace

InputFiles find_inputs(const std::string& path, const std::string& key,
                       DocumentFormat /*format*/) try {
  const std::vector<Path> matches = matches_of(path);
  if (matches.empty()) reject(key, ": ", path, ": no such file or folder");
  InputFiles files;
  for (const Path& match : matches) add(match, false, files);
  return files;
} catch (const fs::filesystem_error& error) {
  reject(key, ": ", error.path1().string(), ": ", error.code().message());
}

}  // namespace conclave
