#pragma once

// Streams the rows of a Parquet file, through the module in arrow_module.cpp.

#include "core/data/text/records.h"

namespace conclave {

// Whether the file starts as Parquet does, or is named .parquet.
bool is_parquet(const Path& file);

// Where the module is, relative to the running program. A build without Arrow has no such file.
Path parquet_module();

// Reads every column, or only `column`. It is an InputError if the file has no such column, or if
// this build has no Arrow.
std::unique_ptr<RecordSource> open_parquet(const Path& file,
                                           const std::optional<std::string>& column = {});

}  // namespace conclave
