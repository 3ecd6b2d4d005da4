#include "launch/experiments/csv.h"

#include <iomanip>

namespace conclave {
namespace {

// The one that the header has most often.
char find_separator(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n,;")));
  const std::string_view header = text.substr(0, text.find_first_of("\r\n"));
  return std::ranges::max({',', ';', '\t'}, {},
                          [&](char one) { return std::ranges::count(header, one); });
}

void end_row(CsvRow row, CsvTable& table) {
  for (std::string& cell : row.cells) {
    cell.erase(0, cell.find_first_not_of(" \t"));
    cell.erase(cell.find_last_not_of(" \t") + 1);
  }
  const bool names_separator = table.rows.empty() && lower_case(row.cells[0]).starts_with("sep=");
  if (!names_separator && !std::ranges::all_of(row.cells, &std::string::empty))
    table.rows.push_back(std::move(row));
}

}  // namespace

CsvTable read_csv(const Path& file, int64_t most_bytes) {
  const std::string contents = read_file(file, most_bytes);
  if (contents.starts_with("PK\3\4"))
    reject(file.string(), ": this is a workbook or an archive; save its sheet as CSV");
  if (contents.find('\0') != std::string::npos)
    reject(file.string(), ": this is UTF-16, or not text; save it as CSV in UTF-8");
  const std::string_view text = without_bom(contents);
  CsvTable table{find_separator(text)};
  int64_t line = 1;
  CsvRow row{{""}, line};
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    std::string& cell = row.cells.back();
    if (text.substr(i, 2) == "\r\n") continue;
    const bool ends_line = letter == '\n' || letter == '\r';
    line += ends_line ? 1 : 0;
    if (is_quoted && text.substr(i, 2) == "\"\"") {
      cell += text[++i];
    } else if (letter == '"' && (is_quoted || cell.find_first_not_of(' ') == std::string::npos)) {
      is_quoted = !is_quoted;
    } else if (!is_quoted && letter == table.separator) {
      row.cells.emplace_back();
    } else if (!is_quoted && ends_line) {
      end_row(std::exchange(row, {{""}, line}), table);
    } else {
      cell += letter;
    }
  }
  if (is_quoted) reject(file.string(), ":", row.line, ": a quotation mark is never closed");
  end_row(row, table);
  return table;
}

// A spreadsheet would run text that starts like a formula.
std::string csv_cell(const Json& value) {
  if (value.is_null() || to_line(value) == "null") return "";
  if (value.is_primitive() && !value.is_string()) return to_line(value);
  std::string text;
  for (const Json& part : value)
    text +=
        concat(text.empty() ? "" : " ", part.is_string() ? part.get<std::string>() : to_line(part));
  const size_t first = text.find_first_not_of(' ');
  const bool is_formula = first != std::string::npos && text.find_first_of("=+-@\t\r") == first;
  return concat(std::quoted(is_formula ? "'" + text : text, '"', '"'));
}

}  // namespace conclave
