#pragma once

// Charts as self-contained SVG. Lines differ in dash and marker as well as in colour.

#include <string>
#include <vector>

namespace conclave {

// Escapes text for use in an HTML or SVG element or quoted attribute.
std::string escaped(const std::string& text);

struct Series {
  std::string label;
  std::vector<std::pair<double, double>> points;  // x ascending
};

struct Axes {
  std::string x;
  std::string y;
  bool y_from_zero = false;
  // The y axis is fitted only to points with x >= settling · (their series' last x). Earlier points
  // may lie outside the chart.
  double y_fit_from = 0;
};

// Every chart function returns "" if there is nothing to draw.
std::string line_chart(const std::vector<Series>& all, const Axes& axes);

struct DotRow {
  std::string label;
  std::vector<double> values;
};

// Draws a row for each label, with a dot for each value.
std::string dot_chart(const std::vector<DotRow>& rows, const std::string& axis, bool from_zero);

// A heat map of token counts [layers, experts], each relative to its layer's mean.
std::string load_map(const std::vector<std::vector<int64_t>>& expert_tokens);

}  // namespace conclave
