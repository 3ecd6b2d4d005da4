#pragma once

// Charts as self-contained SVG. Lines differ in dash and marker as well as in colour. A point or a
// cell under the pointer shows its values above the chart, by CSS alone.

#include <cstdint>
#include <string>
#include <vector>

namespace conclave {

// Escapes text for use in an HTML or SVG element or quoted attribute.
std::string escaped(const std::string& text);

// Formats a value to four digits, with an SI prefix: 250, 1.5M, 2T.
std::string with_prefix(double value);

struct ChartPoint {
  double x;
  double y;
  double low = y;  // where these differ, a band is drawn between them
  double high = y;
  std::string remark;  // shown with its values
};

struct Series {
  enum class Style : std::uint8_t { line_and_markers, line, markers };

  std::string label;
  std::vector<ChartPoint> points;  // x ascending
  Style style = Style::line_and_markers;
};

struct Axes {
  std::string x;
  std::string y;
  // The y axis is fitted only to points with x >= y_fit_from · (their series' last x). Earlier
  // points may lie outside the chart.
  double y_fit_from = 0;
  bool is_logarithmic = false;  // on both axes; points that are not above zero are left out
};

// Every chart function returns "" if there is at most one point to draw.
std::string line_chart(std::vector<Series> all, const Axes& axes, bool has_legend = true);

// The line and marker of series number `index`, for a legend that several charts share.
std::string legend_key(size_t index);

struct DotRow {
  std::string label;
  std::vector<double> values;
};

// Draws a row for each label, with a dot for each value.
std::string dot_chart(const std::vector<DotRow>& rows, const std::string& axis, bool from_zero);

// A heat map of token counts [layers, experts], each relative to its layer's mean. `numbers` has
// the layers' numbers.
std::string load_map(const std::vector<std::vector<int64_t>>& expert_tokens,
                     const std::vector<int64_t>& numbers);

}  // namespace conclave
