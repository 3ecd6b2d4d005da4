#include "launch/report/page.h"

#include <utility>

#include "core/util/text.h"

namespace conclave {

ReportPage::ReportPage()
    : html(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Conclave report</title><link rel="icon" href="data:,"><style>
body { font: 15px/1.4 sans-serif; color: #000; background: #fff; max-width: 1160px; margin: 1em auto; padding: 0 1em }
figure { display: inline-block; vertical-align: top; margin: 0 1em 1em 0; max-width: 100% }
figure > svg { max-width: 100%; height: auto }
figcaption { font-weight: bold; overflow-wrap: anywhere; max-width: 560px }
p, summary { overflow-wrap: anywhere }
details details { margin-left: 1.2em }
summary { cursor: pointer; margin: .3em 0 }
table { border-collapse: collapse; display: block; overflow-x: auto; margin-bottom: 1em;
  font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; border-bottom: 1px solid #ccc; text-align: right }
th:first-child, .text th, .text td { text-align: left }
.text td { font-family: monospace; white-space: pre }
.texts { display: flex; flex-wrap: wrap; gap: 0 1em; padding: .5em 0; border-bottom: 1px solid #ccc }
.texts div { flex: 1 1 14em; min-width: 0 }
pre { margin: .2em 0; font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere; max-height: 16em; overflow-y: auto }
.legend { position: sticky; top: 0; max-height: 25vh; overflow-y: auto; background: #fff;
  margin-bottom: 1em }
.legend span { display: inline-block; margin: .2em 1em .2em 0; overflow-wrap: anywhere }
#switch { position: sticky; top: 0; z-index: 1; float: right; padding: .3em .6em; background: #fff; border: 1px solid #ccc }
body:has(#log:checked) .linear, body:not(:has(#log:checked)) .logarithmic { display: none }
</style></head><body><label id="switch"><input type="checkbox" id="log" checked> Logarithmic axes</label>
<h1>Conclave report</h1>
)") {}

void ReportPage::add(const std::string& markup) { html += std::exchange(heading_, {}) + markup; }

void ReportPage::heading(const std::string& text) {
  heading_ = concat("<h2>", escaped(text), "</h2>\n");
}

void ReportPage::texts(const std::vector<Text>& all) {
  add("<div class='texts'>");
  for (const auto& [label, text] : all) {
    html += concat("<div><b>", escaped(label), "</b><pre>\n");
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) html += escaped(line) + "\n";
    html += "</pre></div>";
  }
  html += "</div>\n";
}

void ReportPage::open_legend(const std::vector<std::string>& labels) {
  shares_legend_ = true;
  html += "<section><div class='legend'>";
  for (size_t i = 0; labels.size() > 1 && i < labels.size(); ++i)
    html += concat("<span>", legend_key(i), escaped(labels[i]), "</span> ");
  html += "</div>\n";
}

void ReportPage::close_legend() {
  shares_legend_ = false;
  html += "</section>\n";
}

void ReportPage::paragraph(const std::string& text) { add(concat("<p>", escaped(text), "</p>\n")); }

void ReportPage::table(const std::vector<TableRow>& rows, bool is_of_text) {
  add(is_of_text ? "<table class='text'>" : "<table>");
  for (size_t i = 0; i < rows.size(); ++i) {
    html += "<tr>";
    for (size_t j = 0; j < rows[i].size(); ++j) {
      const char* tag = i == 0 || j == 0 ? "th" : "td";
      html += concat("<", tag, ">", escaped(rows[i][j]), "</", tag, ">");
    }
    html += "</tr>\n";
  }
  html += "</table>\n";
}

void ReportPage::figure(const std::string& name, const std::string& caption,
                        const std::string& chart, const char* shown_if) {
  if (chart.empty()) return;
  charts[name] = chart;
  add(concat("<figure id='", name, "' class='", shown_if, "'><figcaption>", escaped(caption),
             "</figcaption>", chart, "</figure>"));
}

void ReportPage::lines(const std::string& name, const std::string& caption,
                       const std::vector<Series>& series, const Axes& axes) {
  Axes logarithmic = axes;
  logarithmic.is_logarithmic = true;
  const bool has_both = !line_chart(series, logarithmic).empty();
  const auto add_one = [&](const std::string& own_name, const Axes& own, const char* shown_if) {
    figure(own_name, caption, line_chart(series, own, !shares_legend_), shown_if);
    if (charts.contains(own_name))
      charts[own_name] = line_chart(series, own);  // a file stands alone
  };
  add_one(name, axes, has_both ? "linear" : "");
  add_one(name + "-log", logarithmic, "logarithmic");
}

void ReportPage::open_details(const std::string& summary, bool is_shown) {
  add(concat("<details", is_shown ? " open" : "", "><summary>", escaped(summary), "</summary>\n"));
}

void ReportPage::close_details() { html += "</details>\n"; }

void ReportPage::finish() { html += "</body></html>\n"; }

}  // namespace conclave
