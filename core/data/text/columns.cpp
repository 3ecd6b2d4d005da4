#include "core/data/text/columns.h"

#include <algorithm>
#include <set>

#include "core/chat/row_shapes.h"
#include "core/data/text/csv_rows.h"

namespace conclave {
namespace {

// The fields of one group stand for one another, so the one that is named displaces the others.
constexpr std::array asking_fields{"messages",    "conversations", "conversation", "prompt",
                                   "instruction", "question",      "problem",      "query"};
constexpr std::array answering_fields{"completion", "output", "response", "solution", "answer"};
constexpr std::array other_fields{
    "input",    "context",  "system",    "history",   "reasoning_content",    "reasoning",
    "thinking", "tools",    "functions", "documents", "chat_template_kwargs", "label",
    "chosen",   "rejected", "text"};

bool is_among(std::span<const char* const> fields, const std::string& field) {
  return std::ranges::count(fields, field) > 0;
}

// The row's own spelling of the name, or an empty string.
std::string find_column(const Json& row, const std::string& name) {
  if (row.contains(name)) return name;
  const std::string wanted = lower_case(name);
  for (const auto& [key, value] : row.items()) {
    if (lower_case(key) == wanted) return key;
  }
  return "";
}

std::string list_fields(const Json& row) {
  std::string list;
  for (const auto& [key, value] : row.items()) {
    if (list.size() > 200) return list + ", ...";
    list += (list.empty() ? "" : ", ") + to_line(key.substr(0, 40));
  }
  return list.empty() ? "none" : list;
}

// Visits the good ones of the first `most` rows, until `is_wanted` accepts one.
bool find_row(const Path& file, int64_t most, const std::function<bool(const Json&)>& is_wanted) {
  RowReader reader(file);
  for (int64_t i = 0; i < most; ++i) {
    try {
      const std::optional<Row> row = reader.next();
      if (!row || is_wanted(row->fields)) return row.has_value();
    } catch (const BadRow&) {
      continue;
    }
  }
  return false;
}

}  // namespace

Json with_our_names(Json row, const ColumnNames& columns) {
  Json named = Json::object();
  std::set<std::string> replaced;
  for (const auto& [field, column] : columns) {
    const std::string found = find_column(row, column);
    if (found.empty()) continue;
    named[field] = row[found];
    replaced.insert(lower_case(found));
    if (is_among(asking_fields, field)) replaced.insert(asking_fields.begin(), asking_fields.end());
    if (is_among(answering_fields, field))
      replaced.insert(answering_fields.begin(), answering_fields.end());
  }
  // To name the chosen answers is to ask for them alone.
  if (replaced.contains("chosen") && !named.contains("chosen")) replaced.insert("rejected");
  for (const auto& [key, value] : row.items()) {
    const std::string name = lower_case(key);
    if (replaced.contains(name) || named.contains(name) || (name != key && row.contains(name)))
      continue;
    named[name] = std::move(value);
  }
  return named;
}

RowKind kind_of_row(const Json& row, const DocumentOptions& options) {
  const auto text_in = [&](const std::string& column) {
    const std::string found = find_column(row, column);
    return !found.empty() && row[found].is_string() ? found : "";
  };
  if (const auto named = options.columns.find("text"); named != options.columns.end()) {
    if (const std::string found = text_in(named->second); !found.empty()) return {false, found};
  }
  const Json named = with_our_names(row, options.columns);
  return {has_conversation_fields(named) ||
              (options.use == RowUse::prompts && has_prompt_fields(named)),
          text_in(options.field)};
}

RowKind kind_of_rows(const Path& file, const DocumentOptions& options) try {
  RowKind kind;
  find_row(file, 1000, [&](const Json& row) {
    kind = kind_of_row(row, options);
    return kind.is_known();
  });
  return kind;
} catch (const InputError&) {
  return {};
}

void check_columns(const std::vector<Path>& files, const DocumentOptions& options) {
  const char* key = options.from == SettingsFrom::data_keys ? "data.columns" : "--columns";
  for (const auto& pair : options.columns) {
    const std::string& field = pair.first;
    const std::string& column = pair.second;
    if (!is_among(asking_fields, field) && !is_among(answering_fields, field) &&
        !is_among(other_fields, field)) {
      reject(key, ": a row has no field ", to_line(field),
             ". Conclave's name comes first, such as ",
             "instruction, output, system, messages or text, and then the file's");
    }
    std::string seen;
    const auto has_it = [&](const Path& file) {
      return holds_rows(file, options.format) && find_row(file, INT64_MAX, [&](const Json& row) {
               if (seen.empty()) seen = concat(". ", file.string(), " has ", list_fields(row));
               return !find_column(row, column).empty();
             });
    };
    if (std::ranges::none_of(files, has_it))
      reject(key, ": no file has a column ", to_line(column), seen);
  }
}

std::string describe_missing_text(const Path& file, const Record& record,
                                  const DocumentOptions& options) {
  std::string fault =
      concat(place_of(file, record), ": this row has no text in a field \"", options.field, '"');
  Json row;
  try {
    row = parse_record(file, record).fields;
  } catch (const BadRow& error) {
    return error.what();
  }
  const bool is_prepare = options.from == SettingsFrom::prepare_flags;
  if (kind_of_row(row, options).is_conversation) {
    return fault + (is_prepare ? ". This looks like a conversation: `conclave train` and `conclave "
                                 "eval` read files of conversations directly, with no `prepare`"
                               : ". It is a conversation among plain texts; keep each kind in a "
                                 "file of its own");
  }
  if (row.contains(options.field)) return fault;
  return concat(
      fault, is_prepare ? "" : ", and no conversation", "; its fields are ", list_fields(row),
      is_csv(file) ? ", as the first row has them, so remove any title above the columns' names. "
                   : ". ",
      is_prepare ? "Name the text's with --field, or give --format text"
      : options.from == SettingsFrom::data_keys
          ? "Say which is which, as in data.columns={instruction: A, output: B} or "
            "data.columns={text: A}"
          : "Say which is which, as in --columns instruction=A,output=B or --columns "
            "text=A, which is data.columns in training");
}

}  // namespace conclave
