#pragma once

// Charts as self-contained SVG. Lines differ in dash and marker as well as in colour.

#include <string>
#include <vector>

namespace conclave {

// For HTML and SVG, in an element or a quoted attribute.
std::string escaped(const std::string& text);

struct Series {
  std::string label;
  std::vector<std::pair<double, double>> points;  // x ascending
};

struct Axes {
  std::string x;
  std::string y;
  bool y_from_zero = false;
  // The y axis is fitted to the points after this share of each series, and earlier ones may lie
  // above it.
  double settling = 0;
};

// Each returns nothing if there is nothing to draw.
std::string line_chart(const std::vector<Series>& all, const Axes& axes);

struct DotRow {
  std::string label;
  std::vector<double> values;
};

// A row for each label, with a dot for each value.
std::string dot_chart(const std::vector<DotRow>& rows, const std::string& axis, bool from_zero);

// Layers by experts, each cell's load as a multiple of an even share.
std::string load_map(const std::vector<std::vector<int64_t>>& expert_tokens);

}  // namespace conclave
