#pragma once

// Streams the elements of a file that is one JSON array.

#include "core/data/text/records.h"

namespace conclave {

// Judges by the file's start. JSON Lines whose first line is a stray array are not an array.
bool is_json_array(const Path& file);

std::unique_ptr<RecordSource> open_json_array(const Path& file);

}  // namespace conclave
