#include "core/data/text/rows.h"

#include "core/data/text/documents.h"
#include "core/data/text/parquet.h"
#include "core/data/text/records.h"

namespace conclave {

RowReader::RowReader(const Path& file) : file_(file), records_(RecordSource::open(file)) {}

std::optional<Row> RowReader::next() {
  const std::optional<Record> record = records_->next();
  if (!record) return {};
  if (const JsonLine scanned = scan_json_line(record->text, ""); !scanned.fault.empty())
    reject(describe_syntax_error(file_, *record, scanned));
  const std::string where = place_of(file_, *record);
  return with_json<Json>(to_standard_json(record->text), where,
                         [&](const Json& fields) { return Row{fields, where}; });
}

bool holds_conversations(const Path& file, bool* has_text_too) try {
  if (has_text_too) *has_text_too = false;
  if (!is_json_lines(file, DocumentFormat::by_name) && !is_parquet(file)) return false;
  const std::optional<Record> first = RecordSource::open(file)->next();
  if (!first || !is_conversation(first->text)) return false;
  const bool has_text = scan_json_line(first->text, "text").field.data() != nullptr;
  if (has_text_too) *has_text_too = has_text;
  return !has_text;
} catch (const InputError&) {
  return false;  // the error is reported when the file is read
}

}  // namespace conclave
