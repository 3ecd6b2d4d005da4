#include "launch/report/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <numeric>

#include "core/util/text.h"

namespace conclave {
namespace {

constexpr double width = 560;
constexpr double right = width - 24;
constexpr double top = 44;  // the values of what is pointed at go above it
constexpr double row_height = 20;

constexpr std::array colours{"#000000", "#0072b2", "#d55e00", "#009e73",
                             "#9a4d8f", "#8a6d00", "#666666"};
constexpr std::array dashes{"none", "7 3", "2 3", "9 3 2 3"};
constexpr std::array markers{"m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0", "m-3-3h6v6h-6z",
                             "m0-4.5l4 7.5h-8z", "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z",
                             "m0 4.5l4-7.5h-8z"};

std::string text_at(double x, double y, const char* anchor, const std::string& text) {
  return concat("<text x='", fixed(x, 1), "' y='", fixed(y, 1), "' text-anchor='", anchor, "'>",
                escaped(text), "</text>");
}

std::string title_beside(double y, const std::string& text) {
  return concat("<g transform='rotate(-90)'>", text_at(-y, 14, "middle", text), "</g>");
}

std::string rule(double x1, double y1, double x2, double y2) {
  return concat("<path d='M", fixed(x1, 1), " ", fixed(y1, 1), "L", fixed(x2, 1), " ", fixed(y2, 1),
                "' stroke='#ddd'/>");
}

std::string marker(size_t index, double x, double y) {
  const char* colour = colours[index % colours.size()];
  return concat("<path d='M", fixed(x, 1), " ", fixed(y, 1), markers[index % markers.size()],
                "' stroke='", colour, "' fill='", index % 2 == 0 ? colour : "#fff", "'/>");
}

std::string stroke(size_t index, const std::string& path) {
  return concat("<path d='", path, "' fill='none' stroke-width='1.5' stroke='",
                colours[index % colours.size()], "' stroke-dasharray='",
                dashes[index % dashes.size()], "'/>");
}

// `shape` is the start of an element's tag. Pointing at it shows the two lines.
std::string with_values(const std::string& shape, const std::string& first,
                        const std::string& second) {
  return concat("<g class='point'>", shape, "/><g display='none' pointer-events='none'>",
                text_at(4, 14, "start", first), text_at(4, 30, "start", second), "</g></g>");
}

std::string spot(double x, double y) {
  return concat("<circle cx='", fixed(x, 1), "' cy='", fixed(y, 1), "' r='7' fill-opacity='0'");
}

std::string picture(double height, const std::string& title, const std::string& contents) {
  return concat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height,
      "' viewBox='0 0 ", width, " ", height,
      "' role='img' font-family='sans-serif' font-size='12'><title>", escaped(title),
      "</title><style>.point:hover>g{display:inline}.point:hover>:first-child{stroke:#000}</style>",
      "<rect width='100%' height='100%' fill='#fff'/>\n", contents, "</svg>\n");
}

// Maps values to pixels. A linear range is widened to end at round numbers.
class Scale {
 public:
  Scale(const std::vector<double>& values, double from, double to, bool is_logarithmic = false)
      : from_(from), to_(to), is_logarithmic_(is_logarithmic) {
    const auto [least, most] = std::ranges::minmax(values);
    const double margin = std::pow(std::max(most / least, 1.1), 0.03);
    if (is_logarithmic) {
      least_ = least / margin;
      most_ = most * margin;
    }
    if (is_logarithmic && most_ / least_ >= 8) {
      const double decades = std::log10(most_ / least_);
      for (int power = std::floor(std::log10(least_)); power <= std::log10(most_); ++power) {
        for (const int digit : {1, 2, 5}) {
          if (digit == 1 ? power % static_cast<int>(decades / 8 + 1) == 0 : decades < 2.7)
            ticks_.push_back(digit * std::pow(10, power));
        }
      }
    } else {
      const double rough = std::max({most - least, 1e-2 * std::abs(most), 1e-30}) / 5;
      const double power = std::pow(10, std::floor(std::log10(rough)));
      const double step = power * (rough > 5 * power   ? 10
                                   : rough > 2 * power ? 5
                                   : rough > power     ? 2
                                                       : 1);
      const double first = std::floor(least / step);
      for (int i = 0; i <= std::max(1.0, std::ceil(most / step) - first); ++i)
        ticks_.push_back((first + i) * step);
    }
    if (!is_logarithmic) {
      least_ = ticks_.front();
      most_ = ticks_.back();
    }
    std::erase_if(ticks_, [&](double tick) { return tick < least_ || tick > most_; });
  }

  double operator()(double value) const {
    const double share = is_logarithmic_ ? std::log(value / least_) / std::log(most_ / least_)
                                         : (value - least_) / (most_ - least_);
    return from_ + (to_ - from_) * share;
  }

  // Concatenates draw(pixel, label) over all ticks.
  [[nodiscard]] std::string ticks(const auto& draw) const {
    std::string all;
    for (const double tick : ticks_) all += draw((*this)(tick), with_prefix(tick));
    return all + "\n";
  }

 private:
  double from_;
  double to_;
  bool is_logarithmic_;
  double least_ = 0;
  double most_ = 0;
  std::vector<double> ticks_;
};

// The band, the line and the markers of series number `index`.
std::string draw_series(const Series& series, size_t index, const Scale& x, const Scale& y) {
  const auto at = [&](double across, double up) {
    return concat("L", fixed(x(across), 1), " ", fixed(y(up), 1));
  };
  const double gap = series.style == Series::Style::markers ? 0 : 48;  // between markers
  std::string line;
  std::string band;
  std::string marks;
  for (double next = 0; const ChartPoint& point : series.points) {
    line += at(point.x, point.y);
    band = concat(at(point.x, point.low), band, at(point.x, point.high));
    if (series.style == Series::Style::line || x(point.x) < next) continue;
    marks += marker(index, x(point.x), y(point.y));
    if (gap > 0) next = x(point.x) + gap;
  }
  if (series.style == Series::Style::markers) return marks;
  const bool has_band = std::ranges::any_of(
      series.points, [](const ChartPoint& point) { return point.low < point.high; });
  return concat(
      has_band ? concat("<path class='band' d='M", band.substr(1), "z' fill-opacity='0.15' fill='",
                        colours[index % colours.size()], "'/>")
               : "",
      stroke(index, "M" + line.substr(1)), marks, "\n");
}

std::string horizontal_axis(const Scale& x, double left, double bottom, const std::string& title) {
  return x.ticks([&](double at, const std::string& label) {
    return rule(at, top, at, bottom) + text_at(at, bottom + 16, "middle", label);
  }) + text_at((left + right) / 2, bottom + 34, "middle", title);
}

}  // namespace

std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : text) {
    const bool is_control = c >= 0 && c < ' ';
    result += std::string_view("<>&'\"").find(c) != std::string::npos
                  ? concat("&#", int{c}, ";")
                  : std::string(1, is_control ? ' ' : c);
  }
  return result;
}

std::string with_prefix(double value) {
  constexpr std::array prefixes{"", "k", "M", "G", "T", "P", "E", "Z", "Y"};
  size_t prefix = 0;
  for (; std::abs(value) >= 999.95 && prefix + 1 < prefixes.size(); ++prefix) value /= 1000;
  return concat(std::setprecision(4), value, prefixes[prefix]);
}

std::string legend_key(size_t index) {
  return concat("<svg width='50' height='12'>", stroke(index, "M0 6h44"), marker(index, 22, 6),
                "</svg>");
}

std::string line_chart(std::vector<Series> all, const Axes& axes, bool has_legend) {
  constexpr double left = 72;
  constexpr double bottom = top + 278;
  std::vector<double> xs;
  std::vector<double> ys;
  for (Series& series : all) {
    std::erase_if(series.points, [&](const ChartPoint& point) {
      return !std::isfinite(point.x + point.y + point.low + point.high) ||
             (axes.is_logarithmic && std::min({point.x, point.y, point.low}) <= 0);
    });
    for (const ChartPoint& point : series.points) {
      xs.push_back(point.x);
      if (axes.is_logarithmic || point.x >= axes.y_fit_from * series.points.back().x)
        ys.insert(ys.end(), {point.y, point.low, point.high});
    }
  }
  if (xs.size() < 2 || ys.empty()) return "";
  if (!axes.is_logarithmic) xs.push_back(0);
  const Scale x(xs, left, right, axes.is_logarithmic);
  const Scale y(ys, bottom, top, axes.is_logarithmic);
  std::string frame = horizontal_axis(x, left, bottom, axes.x) +
                      title_beside((top + bottom) / 2, axes.y) +
                      y.ticks([&](double at, const std::string& label) {
                        return rule(left, at, right, at) + text_at(left - 6, at + 4, "end", label);
                      });
  std::string lines;
  std::string values;
  double legend = bottom + 40;
  for (size_t i = 0; i < all.size(); ++i) {
    const auto& [label, points, style] = all[i];
    if (points.empty()) continue;
    lines += draw_series(all[i], i, x, y);
    for (const auto& [across, up, low, high, remark] : points) {
      if (y(up) < top - 5) continue;
      values += with_values(
          spot(x(across), y(up)), concat(label, remark.empty() ? "" : ": ", remark),
          concat(with_prefix(up),
                 low < high ? concat(" (", with_prefix(low), " to ", with_prefix(high), ")") : "",
                 " at ", with_prefix(across), " ", axes.x));
    }
    if (!has_legend) continue;
    legend += row_height;
    frame += concat(
        style == Series::Style::markers ? "" : stroke(i, concat("M", left, " ", legend - 4, "h44")),
        style == Series::Style::line ? "" : marker(i, left + 22, legend - 4),
        text_at(left + 52, legend, "start", label));
  }
  // The nested <svg> clips the lines to the plot area.
  return picture(
      legend + 12, concat(axes.y, " against ", axes.x),
      concat(frame, "<svg y='", top - 5, "' height='", bottom - top + 10,
             "'><g transform='translate(0 ", 5 - top, ")'>", lines, "</g></svg>", values));
}

std::string dot_chart(const std::vector<DotRow>& rows, const std::string& axis, bool from_zero) {
  constexpr double left = 24;
  constexpr double pitch = 36;
  std::vector<double> values;
  for (const DotRow& row : rows) values.insert(values.end(), row.values.begin(), row.values.end());
  if (values.size() < 2) return "";
  if (from_zero) values.push_back(0);
  const Scale x(values, left, right);
  const double bottom = top + pitch * std::ssize(rows);
  std::string contents = horizontal_axis(x, left, bottom, axis);
  for (double y = top + 26; const DotRow& row : rows) {
    contents += text_at(left + 4, y - 10, "start", row.label) + rule(left, y, right, y);
    for (const double value : row.values)
      contents += marker(0, x(value), y) +
                  with_values(spot(x(value), y), row.label, concat(std::setprecision(6), value));
    y += pitch;
  }
  return picture(bottom + 44, axis, contents);
}

std::string load_map(const std::vector<std::vector<int64_t>>& expert_tokens,
                     const std::vector<int64_t>& numbers) {
  if (expert_tokens.empty() || expert_tokens[0].size() < 2 ||
      expert_tokens.size() != numbers.size())
    return "";
  constexpr double left = 48;
  const auto layers = std::ssize(expert_tokens);
  const auto experts = std::ssize(expert_tokens[0]);
  const double across = (right - left) / experts;
  const double down = std::min(row_height, 400.0 / layers);
  const double bottom = top + down * layers;
  const auto cell = [](double x, double y, double wide, double high, double load) {
    const long grey = std::lround(255 * (1 - std::min(load, 3.0) / 3));
    return concat("<rect x='", fixed(x, 1), "' y='", fixed(y, 1), "' width='", fixed(wide, 1),
                  "' height='", fixed(high, 1), "' fill='rgb(", grey, ",", grey, ",", grey,
                  ")' stroke='#888' stroke-width='0.3'");
  };
  std::string contents = title_beside((top + bottom) / 2, "layer") +
                         text_at((left + right) / 2, bottom + 32, "middle", "expert");
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::vector<int64_t>& counts = expert_tokens[layer];
    const double even = std::max(1.0, std::reduce(counts.begin(), counts.end(), 0.0)) / experts;
    for (int64_t e = 0; e < std::ssize(counts); ++e)
      contents += with_values(
          cell(left + e * across, top + layer * down, across, down, counts[e] / even),
          concat("layer ", numbers[layer], ", expert ", e),
          concat(plural(counts[e], "token"), ": ", fixed(counts[e] / even, 2), " even shares"));
    if (layer % (layers / 21 + 1) == 0)
      contents += text_at(left - 6, top + (layer + 0.5) * down + 4, "end", concat(numbers[layer]));
    contents += "\n";
  }
  for (int64_t e = 0; e < experts; e += (experts + 15) / 16)
    contents += text_at(left + (e + 0.5) * across, bottom + 15, "middle", concat(e));
  contents += text_at(left, bottom + 56, "start", "load, in even shares:");
  for (double x = left + 140; const double load : {0.0, 0.5, 1.0, 2.0, 3.0}) {
    contents += cell(x, bottom + 44, 16, 16, load) + "/>" +
                text_at(x + 20, bottom + 56, "start", concat(load, load == 3 ? " or more" : ""));
    x += 56;
  }
  return picture(bottom + 70, "Load by layer and expert", contents);
}

}  // namespace conclave
