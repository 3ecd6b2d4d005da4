#pragma once

#include "launch/experiments/run_record.h"
#include "launch/report/page.h"

namespace conclave {

// `remarks` are shown first, as text.
ReportPage make_report(const std::vector<Variant>& variants,
                       const std::vector<std::string>& remarks);

}  // namespace conclave
