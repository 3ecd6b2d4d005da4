#pragma once

// Reads the documents of many files on several threads. A text file is one document. A .jsonl,
// .ndjson or .json file has one document per line, or per element if it is one array. CSV, Parquet
// and Arrow files have one per row. DocumentOptions::format overrides the extension.

#include <functional>
#include <map>

#include "core/options.h"
#include "core/tokenizer/tokenizer.h"
#include "core/util/files.h"

namespace conclave {

enum class DocumentFormat : std::uint8_t { by_name, text, json_lines };

// Also true for a JSON array, which only the contents tell from JSON Lines.
[[nodiscard]] bool is_json_lines(const Path& file, DocumentFormat format);
// Whether the file is in any format that has rows.
[[nodiscard]] bool holds_rows(const Path& file, DocumentFormat format);

// From a field of our rows to the files' name for it.
using ColumnNames = std::map<std::string, std::string>;

// Where the user says how to read files. A message names its cure in those terms.
enum class SettingsFrom : std::uint8_t { prepare_flags, data_keys, row_flags };

struct DocumentOptions {
  DocumentFormat format = DocumentFormat::by_name;
  std::string field = "text";  // the key of the text in each row
  ColumnNames columns;
  bool skips_malformed_lines = false;
  int threads = 0;  // 0: one for each core that this process may use
  SettingsFrom from = SettingsFrom::prepare_flags;
  RowUse use = RowUse::conversations;

  // Ends the error for a row that could be skipped.
  [[nodiscard]] const char* how_to_skip() const;
};

// A document, or part of a long one. Documents are cut only where that changes no token id.
struct Passage {
  std::string text;  // CRLF in a text file has become LF
  bool starts_document;
  bool ends_document;
};

struct ReadingProgress {
  int64_t stored_bytes = 0;  // on-disk bytes read so far
  int64_t total_stored_bytes = 0;
  int64_t documents = 0;
  int64_t skipped_lines = 0;
  std::string first_skipped;  // the first skipped line's file, number and error
};

// Processes the passages that read_documents reads. Each thread has its own worker.
class DocumentWorker {
 public:
  virtual ~DocumentWorker() = default;

  // Runs concurrently with other workers.
  virtual void work(const std::vector<Passage>& passages) = 0;

  // Called after each call of `work`, on one worker at a time and in input order.
  virtual void deliver(const ReadingProgress& progress) = 0;
};

// Throws the error that comes first in the input, as an InputError with its file and line. Text
// must be UTF-8, except with the bytes tokenizer.
ReadingProgress read_documents(const std::vector<Path>& files, const DocumentOptions& options,
                               const SharedTokenizer& tokenizer,
                               const std::function<std::unique_ptr<DocumentWorker>()>& make_worker);

}  // namespace conclave
