#pragma once

#include "core/data/text/input_files.h"
#include "core/data/tokens/shards.h"
#include "core/util/stopwatch.h"
#include "launch/job/job.h"

namespace conclave {

// Calls find_inputs, and logs its warnings and the files that it skipped.
InputFiles list_inputs(const std::string& path, const std::string& key,
                       DocumentFormat format = DocumentFormat::by_name);

// A progress callback that logs a line every few seconds.
class ProgressLog {
 public:
  void operator()(const ReadingProgress& progress);

 private:
  Stopwatch since_start_;
  double next_line_ = 2;
};

// Collective. Returns the documents' tokens from the cache. On a miss, rank 0 tokenizes them. Then
// local rank 0 does the same on each host that cannot see rank 0's cache.
Corpus cached_tokens(const Job& job, const std::vector<Path>& documents,
                     const SharedTokenizer& tokenizer);

}  // namespace conclave
