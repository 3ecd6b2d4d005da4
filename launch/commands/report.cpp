#include "launch/commands/commands.h"
#include "launch/job/job.h"
#include "launch/report/report_page.h"
#include "launch/run/run_changes.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

struct Findings {
  std::vector<Variant> variants;
  std::vector<std::string> remarks;
};

void read_one(const Path& folder, const std::string& label, Findings& findings) {
  RunRecord run = read_run(folder);
  for (const Json& change : run.changes) {
    findings.remarks.push_back(concat(folder.string(), ": at step ", change["step"], ", ",
                                      Change{change["key"], change["from"], change["to"]}.text(),
                                      "."));
  }
  add_run(findings.variants, label, std::move(run));
}

void read_folder(const std::string& folder, bool is_alone, Findings& findings) {
  const Json points = read_sweep_points(folder);
  if (points.empty()) return read_one(folder, folder, findings);
  for (const Json& point : points) {
    const Path run = Path(folder) / point["folder"].get<std::string>();
    if (point["status"] == "failed") {
      findings.remarks.push_back(concat(run.string(), " failed: ", point.value("error", "")));
    } else if (fs::exists(run / "config.yaml")) {
      read_one(run, (is_alone ? "" : folder + ": ") + point["label"].get<std::string>(), findings);
    } else {
      findings.remarks.push_back(run.string() + " has not started.");
    }
  }
}

Json write_report(const ReportOptions& options) {
  const Path output = options.output;
  with_output_path(output, "--output", [&] {
    if (!fs::exists(output) || output.extension() == ".html") return;
    reject("--output: ", options.output, " exists already, and only an .html file is replaced");
  });
  Findings findings;
  for (auto run = options.runs.begin(); run != options.runs.end(); ++run) {
    if (std::find(options.runs.begin(), run, *run) == run)
      read_folder(*run, options.runs.size() == 1, findings);
  }
  find_efficiencies(findings.variants);
  const ReportPage page = make_report(findings.variants, findings.remarks);
  with_output_path(output, "--output",
                   [&] { fs::create_directories(fs::absolute(output).parent_path()); });
  check_writable(output, "--output");
  if (const Path folder = options.charts; !folder.empty()) {
    with_output_path(folder, "--charts", [&] { fs::create_directories(folder); });
    for (const auto& [name, chart] : page.charts)
      check_writable(folder / (name + ".svg"), "--charts");
  }
  write_file(output, page.html);
  Json charts = Json::array();
  for (const auto& [name, chart] : page.charts) {
    if (options.charts.empty()) break;
    write_file(charts.emplace_back(Path(options.charts) / (name + ".svg")).get<std::string>(),
               chart);
  }
  return {{"output", options.output}, {"charts", charts}};
}

}  // namespace

void report(Job& job, const ReportOptions& options) {
  Json result;
  job.run_with_heartbeat([&] {
    if (job.is_leader()) result = write_report(options);
  });
  job.print((options.json ? to_line(result) : "wrote " + options.output) + "\n");
}

}  // namespace conclave
