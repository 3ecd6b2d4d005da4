#pragma once

// The parts of a report that are not curves. Each adds itself to the page.

#include "launch/experiments/run_record.h"
#include "launch/report/page.h"

namespace conclave {

constexpr const char* crowded = "more ranks than cores or GPUs";

// What a single run has learnt: its losses and scores against steps, and some of its answers.
void add_progress(const RunRecord& run, ReportPage& page);

void add_overview(const std::vector<Variant>& variants, ReportPage& page);
void add_phases(const std::vector<Variant>& variants, ReportPage& page);
void add_differing_settings(const std::vector<Variant>& variants, ReportPage& page);

// A scaling law with its frontier, if the finished runs differ in both size and length.
void add_scaling_law(const std::vector<Variant>& variants, ReportPage& page);

// The experts' load, and what routing.json says that they specialise in.
void add_experts(const std::vector<Variant>& variants, ReportPage& page);

}  // namespace conclave
