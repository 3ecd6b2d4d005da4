#include "launch/commands/commands.h"
#include "launch/experiments/report_page.h"
#include "launch/job.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

struct Findings {
  std::vector<Variant> variants;
  std::vector<std::string> remarks;
};

void read_folder(const std::string& folder, bool is_alone, Findings& findings) {
  const Json points = read_sweep_points(folder);
  if (points.empty()) return add_run(findings.variants, folder, read_run(folder));
  for (const Json& point : points) {
    const Path run = Path(folder) / point["folder"].get<std::string>();
    if (point["status"] == "failed") {
      findings.remarks.push_back(concat(run.string(), " failed: ", point.value("error", "")));
    } else if (fs::exists(run / "config.yaml")) {
      add_run(findings.variants,
              (is_alone ? "" : folder + ": ") + point["label"].get<std::string>(), read_run(run));
    } else {
      findings.remarks.push_back(run.string() + " has not started.");
    }
  }
}

Json write_report(const ReportOptions& options) {
  const Path output = fs::absolute(options.output);
  if (fs::exists(output) && output.extension() != ".html") {
    reject("--output: ", options.output, " exists already, and only an .html file is replaced");
  }
  Findings findings;
  for (auto run = options.runs.begin(); run != options.runs.end(); ++run) {
    if (std::find(options.runs.begin(), run, *run) == run)
      read_folder(*run, options.runs.size() == 1, findings);
  }
  find_efficiencies(findings.variants);
  const ReportPage page = make_report(findings.variants, findings.remarks);
  fs::create_directories(output.parent_path());
  write_file(output, page.html);
  Json charts = Json::array();
  for (const auto& [name, chart] : page.charts) {
    if (options.charts.empty()) break;
    fs::create_directories(options.charts);
    write_file(charts.emplace_back(Path(options.charts) / (name + ".svg")).get<std::string>(),
               chart);
  }
  return {{"output", options.output}, {"charts", charts}};
}

}  // namespace

void report(Job& job, const ReportOptions& options) {
  Json result;
  job.patiently([&] {
    if (job.is_leader()) result = write_report(options);
  });
  job.print((options.json ? to_line(result) : "wrote " + options.output) + "\n");
}

}  // namespace conclave
