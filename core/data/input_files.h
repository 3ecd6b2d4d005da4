#pragma once

#include <vector>

#include "core/util/files.h"

namespace conclave {

// The files that a path stands for, sorted by what they hold.
struct InputFiles {
  std::vector<Path> documents;  // text or JSON Lines, perhaps compressed
  std::vector<Path> token_files;
  std::vector<Path> prepared;  // folders that `prepare` made
  std::vector<Path> skipped;   // found in a folder, and neither text nor JSON Lines
};

// `path` is a file, a folder or a pattern. A folder stands for the files below it, in order of
// path, without hidden ones. `key` is the setting or option that gave it, for messages.
InputFiles find_inputs(const std::string& path, const std::string& key);

}  // namespace conclave
