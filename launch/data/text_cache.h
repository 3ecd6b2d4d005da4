#pragma once

#include "core/data/text/input_files.h"
#include "core/data/tokens/shards.h"
#include "core/util/stopwatch.h"
#include "launch/job/job.h"

namespace conclave {

// Like find_inputs, with a warning about the files that it leaves out.
InputFiles list_inputs(const std::string& path, const std::string& key,
                       DocumentFormat format = DocumentFormat::by_name);

// Logs a line every few seconds.
class ProgressLog {
 public:
  void operator()(const ReadingProgress& progress);

 private:
  Stopwatch since_start_;
  double next_line_ = 2;
};

// Collective. The documents' tokens, from the cache. If they are not there, rank 0 makes them, and
// then one rank on each host that cannot see rank 0's.
Corpus cached_tokens(const Job& job, const std::vector<Path>& documents,
                     const SharedTokenizer& tokenizer);

}  // namespace conclave
