#pragma once

#include "launch/experiments/run_record.h"

namespace conclave {

struct ReportPage {
  std::string html;                           // with no script, and nothing to fetch
  std::map<std::string, std::string> charts;  // the SVG within it, by a name that suits a file
};

// `remarks` are shown first, as text.
ReportPage make_report(const std::vector<Variant>& variants,
                       const std::vector<std::string>& remarks);

}  // namespace conclave
