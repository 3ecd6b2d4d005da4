#pragma once

#include "launch/experiments/run_record.h"

namespace conclave {

// Adds what a finished run measured to its point's entry.
void add_measurements(const RunRecord& run, Json& point);

// Writes results.json and results.csv, with a summary over seeds, and returns the former.
Json write_results(const Path& folder, const Json& points, std::vector<Variant> finished);

// That summary as a table.
std::string tabulate_results(const Json& results);

}  // namespace conclave
