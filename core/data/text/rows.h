#pragma once

// Reads the rows of a dataset, in JSON Lines, one JSON array or Parquet.

#include <memory>
#include <optional>
#include <string>

#include "core/data/text/records.h"
#include "core/util/json.h"

namespace conclave {

struct Row {
  Json fields;        // always an object
  std::string where;  // "file:line", or "file, row N" for Parquet; see place_of
};

// Streams a file, whose format is told by its contents. JSON may be compressed with gzip or zstd.
// NaN, Infinity and numbers beyond a double's range become null, and a lone surrogate U+FFFD.
class RowReader {
 public:
  explicit RowReader(const Path& file);

  // Returns nothing at the end. A bad row is an InputError that gives its place.
  std::optional<Row> next();

 private:
  Path file_;
  std::unique_ptr<RecordSource> records_;
};

// Whether the file's first row is a conversation: it has `messages`, `conversations`, `prompt` with
// `completion`, or `instruction`. Such a row that also has a string `text` is plain text, and sets
// `has_text_too`. False for a text file, and for bad contents.
bool holds_conversations(const Path& file, bool* has_text_too = nullptr);

}  // namespace conclave
