#pragma once

#include "core/data/text/input_files.h"
#include "core/data/tokens/shards.h"
#include "core/util/stopwatch.h"
#include "launch/job/job.h"

namespace conclave {

// Calls find_inputs, and logs its warnings and the files that it skipped.
InputFiles list_inputs(const std::string& path, const std::string& key,
                       const DocumentOptions& options = {});

// A progress callback that logs a line every few seconds.
class ProgressLog {
 public:
  void operator()(const ReadingProgress& progress);

 private:
  Stopwatch since_start_;
  double next_line_ = 2;
};

// It changes with the tokenizer, and with any file's path, size or time.
uint64_t cache_key(const std::vector<Path>& files, const Tokenizer& tokenizer);

// Collective. Rank 0 calls `make`, and then local rank 0 of every other host, which may not see
// rank 0's cache.
void make_on_each_host(const Job& job, const std::function<void()>& make);

// Collective. Returns the documents' tokens from the cache, and tokenizes them on a miss.
Corpus cached_tokens(const Job& job, const std::vector<Path>& documents,
                     const SharedTokenizer& tokenizer);

}  // namespace conclave
