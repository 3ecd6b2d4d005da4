#include "launch/report/page.h"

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
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; border-bottom: 1px solid #ccc; text-align: right }
th:first-child, .text th, .text td { text-align: left }
.text td { font-family: monospace; white-space: pre }
#switch { position: sticky; top: 0; float: right; padding: .3em .6em; background: #fff; border: 1px solid #ccc }
body:has(#log:checked) .linear, body:not(:has(#log:checked)) .logarithmic { display: none }
</style></head><body><label id="switch"><input type="checkbox" id="log" checked> Logarithmic axes</label>
<h1>Conclave report</h1>
)") {}

void ReportPage::heading(const std::string& text) {
  html += concat("<h2>", escaped(text), "</h2>\n");
}

void ReportPage::paragraph(const std::string& text) {
  html += concat("<p>", escaped(text), "</p>\n");
}

void ReportPage::table(const std::vector<TableRow>& rows, bool is_of_text) {
  html += is_of_text ? "<table class='text'>" : "<table>";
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
  html += concat("<figure id='", name, "' class='", shown_if, "'><figcaption>", escaped(caption),
                 "</figcaption>", chart, "</figure>");
}

void ReportPage::lines(const std::string& name, const std::string& caption,
                       const std::vector<Series>& series, Axes axes) {
  const std::string linear = line_chart(series, axes);
  axes.is_logarithmic = true;
  const std::string logarithmic = line_chart(series, axes);
  figure(name, caption, linear, logarithmic.empty() ? "" : "linear");
  figure(name + "-log", caption, logarithmic, "logarithmic");
}

void ReportPage::open_details(const std::string& summary, bool is_shown) {
  html +=
      concat("<details", is_shown ? " open" : "", "><summary>", escaped(summary), "</summary>\n");
}

void ReportPage::close_details() { html += "</details>\n"; }

void ReportPage::finish() { html += "</body></html>\n"; }

}  // namespace conclave
