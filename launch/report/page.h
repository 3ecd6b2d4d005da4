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

  // It is left out if nothing follows it.
  void heading(const std::string& text);
  void paragraph(const std::string& text);
  // The first row and the first column are headers.
  void table(const std::vector<TableRow>& rows, bool is_of_text = false);
  // Texts of any length, side by side, with their spaces and line breaks.
  struct Text {
    std::string label;
    std::string text;
  };
  void texts(const std::vector<Text>& all);
  // The charts of `lines` between these two share one legend, which stays in view.
  void open_legend(const std::vector<std::string>& labels);
  void close_legend();
  // An empty chart is left out. `name` must suit a file.
  void figure(const std::string& name, const std::string& caption, const std::string& chart,
              const char* shown_if = "");
  // Adds the chart twice. The page's switch shows it with linear or with logarithmic axes.
  void lines(const std::string& name, const std::string& caption, const std::vector<Series>& series,
             const Axes& axes);
  // What is added between these two is shown when its summary is clicked.
  void open_details(const std::string& summary, bool is_shown);
  void close_details();
  void finish();

  std::string html;
  std::map<std::string, std::string> charts;  // the SVG within it, by name

 private:
  void add(const std::string& markup);

  std::string heading_;
  bool shares_legend_ = false;
};

}  // namespace conclave
