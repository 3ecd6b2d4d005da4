#pragma once

#include <string>
#include <vector>

#include "core/util/json.h"

namespace conclave {

struct CsvRow {
  std::vector<std::string> cells;  // without the spaces around them
  int64_t line;
};

struct CsvTable {
  char separator;
  std::vector<CsvRow> rows;  // the header is the first; those with only empty cells are left out
};

// Reads a table as spreadsheets save it, with commas, semicolons or tabs between its cells.
CsvTable read_csv(const Path& file, int64_t most_bytes);

// A list is written as its items with spaces between them. Text stays text in a spreadsheet.
std::string csv_cell(const Json& value);

}  // namespace conclave
