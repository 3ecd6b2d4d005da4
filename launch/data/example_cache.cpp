#include "launch/data/example_cache.h"

#include "core/data/examples/row_encoding.h"
#include "core/tokenizer/files/hf_metadata.h"
#include "core/util/random.h"
#include "launch/data/entry_files.h"
#include "launch/data/text_cache.h"
#include "launch/data/unknown_bytes.h"
#include "launch/hub/hub.h"
#include "launch/job/log.h"

namespace conclave {

Examples cached_examples(const Job& job, const std::vector<Path>& files,
                         const DocumentOptions& options, const SharedTokenizer& tokenizer,
                         const std::string& date) {
  Path entry;
  job.run_on_all_ranks([&] {
    const bool is_dated = ConversationEncoder(tokenizer, date).uses_date();
    HfMetadata settings = HfMetadata::of(*tokenizer);
    settings.source.clear();  // where the model came from changes no token
    const uint64_t key =
        hash_text(cache_key(files, options, *tokenizer),
                  concat(settings.dump(), is_dated ? date : "", static_cast<int>(options.use)));
    entry = cache_folder() / "conversations" / concat(std::hex, key);
  });
  const auto write = [&](const Path& folder) {
    log::info(concat("tokenizing the conversations of ", plural(std::ssize(files), "file"),
                     " into ", entry.string()));
    std::filesystem::create_directory(folder);
    Stopwatch silence;
    const RowCounts counts =
        write_examples(folder / "examples", files, options, tokenizer, date, [&](int64_t rows) {
          if (silence.seconds() < 5) return;
          log::info(plural(rows, "row"));
          silence = {};
        });
    warn_of_unknown_bytes(*tokenizer, counts.unknown_bytes);
    return describe_skipped(counts.skipped, counts.first_skipped);
  };
  Examples examples;
  use_cache_entry(job, entry, [&] { examples = Examples(entry / "examples"); }, write);
  return examples;
}

}  // namespace conclave
