#pragma once

#include <map>
#include <string>
#include <vector>

#include "launch/report/charts.h"

namespace conclave {

using TableRow = std::vector<std::string>;

// A web page with no script, and nothing to fetch. Its methods take plain text, and escape it.
struct ReportPage {
  ReportPage();

  void heading(const std::string& text);
  void paragraph(const std::string& text);
  // The first row and the first column are headers.
  void table(const std::vector<TableRow>& rows, bool is_of_text = false);
  // An empty chart is left out. `name` must suit a file.
  void figure(const std::string& name, const std::string& caption, const std::string& chart,
              const char* shown_if = "");
  // Adds the chart twice. The page's switch shows it with linear or with logarithmic axes.
  void lines(const std::string& name, const std::string& caption, const std::vector<Series>& series,
             Axes axes);
  // What is added between these two is shown when its summary is clicked.
  void open_details(const std::string& summary, bool is_shown);
  void close_details();
  void finish();

  std::string html;
  std::map<std::string, std::string> charts;  // the SVG within it, by name
};

}  // namespace conclave
