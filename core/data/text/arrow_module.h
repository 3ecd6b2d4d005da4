#pragma once

// The interface of the module that links Apache Arrow. Arrow brings about a hundred libraries,
// which would slow every start of the program, so the module is loaded only to read Parquet.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace conclave {

// Damaged contents are an InputError that does not name the file.
class ParquetTable {
 public:
  // Fills `out` from a position in the file, or throws.
  using Read = std::function<void(int64_t position, std::span<char> out)>;

  virtual ~ParquetTable() = default;

  [[nodiscard]] virtual int64_t rows() const = 0;
  [[nodiscard]] virtual std::vector<std::string> columns() const = 0;

  // Leaves the other columns unread. Call it before the first row.
  virtual void keep_only(const std::string& column) = 0;

  // The next row as a JSON object, or nothing at the end.
  virtual std::optional<std::string> next() = 0;
};

// The caller owns the result.
extern "C" [[gnu::visibility("default")]] ParquetTable* conclave_open_parquet(
    int64_t size, const ParquetTable::Read& read);

}  // namespace conclave
