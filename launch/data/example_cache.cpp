#include "launch/data/example_cache.h"

#include "core/chat/conversation_encoder.h"
#include "core/util/random.h"
#include "launch/data/text_cache.h"
#include "launch/data/tokenizer_choice.h"
#include "launch/hub/hub.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

void make_example_entry(const Path& entry, const std::vector<Path>& files,
                        const SharedTokenizer& tokenizer, const std::string& date) {
  try {
    const Examples whole(entry);
    return;
  } catch (const InputError&) {  // the entry is missing or cut short
    std::error_code ignored;
    fs::remove(entry, ignored);
  }
  log::info(concat("tokenizing the conversations of ", plural(std::ssize(files), "file"), " into ",
                   entry.string()));
  const AtomicOutput draft(entry, "CONCLAVE_CACHE");
  Stopwatch silence;
  const int64_t unknown = write_examples(draft.path(), files, tokenizer, date, [&](int64_t rows) {
    if (silence.seconds() < 5) return;
    log::info(plural(rows, "row"));
    silence = {};
  });
  warn_of_unknown_bytes(*tokenizer, unknown);
  try {
    draft.publish();
  } catch (const StorageError&) {
    if (!fs::exists(entry)) throw;  // otherwise another job has published it first
  }
}

}  // namespace

Examples cached_examples(const Job& job, const std::vector<Path>& files,
                         const SharedTokenizer& tokenizer, const std::string& date) {
  Path entry;
  job.run_on_all_ranks([&] {
    const bool is_dated = ConversationEncoder(tokenizer, date).uses_date();
    const uint64_t key =
        hash_text(cache_key(files, *tokenizer), tokenizer->hf_metadata() + (is_dated ? date : ""));
    entry = cache_folder() / "conversations" / concat(std::hex, key);
  });
  make_on_each_host(job, [&] { make_example_entry(entry, files, tokenizer, date); });
  Examples examples;
  job.run_on_all_ranks([&] { examples = Examples(entry); });
  return examples;
}

}  // namespace conclave
