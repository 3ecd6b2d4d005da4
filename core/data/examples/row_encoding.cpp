#include "core/data/examples/row_encoding.h"

#include <omp.h>

#include "core/chat/chat_template.h"
#include "core/data/text/columns.h"

namespace conclave {
namespace {

struct PendingRow {
  Record record;
  std::string where;
  std::vector<Example> examples;
  std::optional<std::string> fault;  // of this row alone
  std::exception_ptr failure;        // ends the reading
};

// Empty at the end of the file. Damage comes last, since an earlier row may be bad too.
std::vector<PendingRow> read_some(RecordSource& records) {
  constexpr size_t rows_at_once = 256;
  std::vector<PendingRow> rows;
  try {
    while (rows.size() < rows_at_once) {
      std::optional<Record> record = records.next();
      if (!record) break;
      rows.push_back({std::move(*record)});
    }
  } catch (const InputError&) {
    rows.push_back({.failure = std::current_exception()});
  }
  return rows;
}

// A prompt ends with a made-up target, so that all its tokens are inputs.
Example as_example(const PromptRow& prompt) {
  Example example{prompt.tokens, std::vector<uint8_t>(prompt.tokens.size()), prompt.note()};
  example.tokens.push_back(0);
  example.is_trained.push_back(1);
  return example;
}

void encode_one(PendingRow& pending, const Path& file, const DocumentOptions& options,
                ConversationEncoder& encoder) try {
  if (pending.failure) return;
  const Row row = parse_record(file, pending.record);
  pending.where = row.where;
  const Json named = with_our_names(row.fields, options.columns);
  if (options.use == RowUse::prompts) {
    pending.examples = {as_example(encoder.encode_prompt(named, row.fields, row.where))};
  } else {
    pending.examples = options.use == RowUse::pairs ? encoder.encode_pair(named, row.where)
                                                    : encoder.encode(named, row.where);
  }
} catch (const MissingTemplate&) {
  pending.failure = std::current_exception();
} catch (const InputError& error) {
  pending.fault = error.what();
} catch (...) {
  pending.failure = std::current_exception();
}

// Each encoder has a thread.
void encode_some(std::vector<PendingRow>& rows, const Path& file, const DocumentOptions& options,
                 std::vector<ConversationEncoder>& encoders) {
  const int64_t count = std::ssize(rows);
#pragma omp parallel for schedule(dynamic) num_threads(encoders.size()) default(none) \
    shared(rows, file, options, encoders, count)
  for (int64_t i = 0; i < count; ++i)
    encode_one(rows[i], file, options, encoders[omp_get_thread_num()]);
}

}  // namespace

RowCounts encode_rows(const std::vector<Path>& files, const DocumentOptions& options,
                      const SharedTokenizer& tokenizer, const std::string& date,
                      const RowVisitor& visit) {
  std::vector<ConversationEncoder> encoders;
  while (std::ssize(encoders) < omp_get_max_threads()) encoders.emplace_back(tokenizer, date);
  RowCounts counts;
  for (const Path& file : files) {
    const std::unique_ptr<RecordSource> records = RecordSource::open(file);
    for (auto rows = read_some(*records); !rows.empty(); rows = read_some(*records)) {
      encode_some(rows, file, options, encoders);
      for (PendingRow& row : rows) {
        if (row.failure) std::rethrow_exception(row.failure);
        if (!row.fault) {
          ++counts.rows;
          visit(row.where, row.examples);
        } else if (!options.skips_malformed_lines) {
          reject(*row.fault, options.how_to_skip());
        } else if (counts.skipped++ == 0) {
          counts.first_skipped = *row.fault;
        }
      }
    }
  }
  if (counts.rows == 0 && counts.skipped > 0)
    reject("every row is bad, starting with ", counts.first_skipped);
  for (const ConversationEncoder& encoder : encoders)
    counts.unknown_bytes += encoder.unknown_bytes();
  return counts;
}

}  // namespace conclave
