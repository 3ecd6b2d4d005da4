#pragma once

#include <vector>

#include "core/data/text/documents.h"

namespace conclave {

// The files that a path stands for, sorted by what they hold.
struct InputFiles {
  std::vector<Path> documents;  // text or JSON Lines, perhaps compressed
  std::vector<Path> token_files;
  std::vector<Path> prepared;       // folders that `prepare` made
  std::vector<Path> skipped;        // found in a folder, and neither text nor JSON Lines
  std::vector<std::string> doubts;  // a warning for each choice that may not be the one meant
};

// `path` is a file, a folder or a pattern. A folder stands for the files below it, in order of
// path, without hidden ones. Each file counts once, however it is reached. `key` is the setting or
// option that gave the path, for messages.
InputFiles find_inputs(const std::string& path, const std::string& key,
                       DocumentFormat format = DocumentFormat::by_name);

}  // namespace conclave
