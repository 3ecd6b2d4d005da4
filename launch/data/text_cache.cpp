#include "launch/data/text_cache.h"

#include "core/util/random.h"
#include "launch/data/tokenizer_choice.h"
#include "launch/hub/hub.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

void make_entry(const Path& entry, const std::vector<Path>& documents,
                const SharedTokenizer& tokenizer) {
  try {
    open_prepared(entry);
    return;
  } catch (const InputError&) {  // the entry is missing or partly deleted
    std::error_code ignored;
    fs::remove_all(entry, ignored);
  }
  log::info(concat("tokenizing ", plural(std::ssize(documents), "file"), " into ", entry.string()));
  const AtomicOutput draft(entry, "CONCLAVE_CACHE");
  const auto counts = write_prepared(draft.path(), documents, tokenizer, {}, {}, ProgressLog());
  warn_of_unknown_bytes(*tokenizer, counts.unknown_bytes);
  try {
    draft.publish();
  } catch (const StorageError&) {
    if (!is_prepared(entry)) throw;  // otherwise another job has published it first
  }
}

}  // namespace

InputFiles list_inputs(const std::string& path, const std::string& key,
                       const DocumentOptions& options) {
  InputFiles files = find_inputs(path, key, options.format, options.field);
  for (const std::string& doubt : files.warnings) log::warn(concat(key, ": ", doubt));
  if (const std::vector<Path>& skipped = files.skipped; !skipped.empty()) {
    log::warn(concat(key, ": left out ", plural(std::ssize(skipped), "file"), " with no documents",
                     skipped.size() > 1 ? ", such as " : ": ", skipped[0].string()));
  }
  return files;
}

void ProgressLog::operator()(const ReadingProgress& progress) {
  const double seconds = since_start_.seconds();
  if (seconds < next_line_) return;
  next_line_ = seconds + 5;
  const auto done = static_cast<double>(progress.stored_bytes);
  const double share = done / static_cast<double>(progress.total_stored_bytes);
  log::info(concat(fixed(100 * share, 1), "%  ", plural(progress.documents, "document"), "  ",
                   fixed(done / seconds / 1e6, 1), " MB/s  ",
                   as_duration(seconds / share - seconds), " left"));
}

uint64_t cache_key(const std::vector<Path>& files, const Tokenizer& tokenizer) {
  uint64_t key = tokenizer.digest();
  for (const Path& file : files) {
    key = hash_text(key, concat(fs::canonical(file), fs::file_size(file), " ",
                                fs::last_write_time(file).time_since_epoch().count()));
  }
  return key;
}

void make_on_each_host(const Job& job, const std::function<void()>& make) {
  for (const bool makes : {job.is_leader(), !job.is_leader() && job.host().local_rank == 0}) {
    job.run_with_heartbeat([&] {
      if (makes) make();
    });
  }
}

Corpus cached_tokens(const Job& job, const std::vector<Path>& documents,
                     const SharedTokenizer& tokenizer) {
  const Path entry = cache_folder() / "tokens" / concat(std::hex, cache_key(documents, *tokenizer));
  make_on_each_host(job, [&] { make_entry(entry, documents, tokenizer); });
  Corpus corpus;
  job.run_on_all_ranks([&] { corpus = open_prepared(entry).training; });
  return corpus;
}

}  // namespace conclave
