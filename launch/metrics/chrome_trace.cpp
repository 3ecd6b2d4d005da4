#include "launch/metrics/chrome_trace.h"

#include "core/util/json.h"
#include "launch/job/log.h"

namespace conclave {

constexpr int64_t traced_steps = 10;

ChromeTrace::ChromeTrace(const Job& job, const Device& device, Path file)
    : job_(job), file_(std::move(file)) {
  if (file_.empty()) return;
  job.run_on_all_ranks([&] {
    if (job.is_leader()) check_writable(file_, "--trace");
  });
  timeline_.emplace([&device] { device.synchronize(); });
}

void ChromeTrace::after_step() {
  if (++steps_ == traced_steps) finish();
}

void ChromeTrace::finish() {
  if (!timeline_) return;
  const int rank = job_.world()->rank();
  std::string events =
      to_line({{"name", "thread_name"},
               {"ph", "M"},
               {"pid", 0},
               {"tid", rank},
               {"args", {{"name", concat("rank ", rank, " on ", job_.host().name)}}}});
  for (const Timeline::Span& span : timeline_->spans()) {
    events += ",\n" + to_line({{"name", phase_names[static_cast<size_t>(span.phase)]},
                               {"ph", "X"},
                               {"pid", 0},
                               {"tid", rank},
                               {"ts", span.begin / 1000},
                               {"dur", span.end / 1000 - span.begin / 1000}});
  }
  timeline_.reset();
  std::string all;
  for (const std::string& part : gather_texts(*job_.world(), events)) {
    all += (all.empty() ? "" : ",\n") + part;
  }
  if (job_.is_leader()) write_file(file_, "{\"traceEvents\":[\n" + all + "\n]}\n");
  log::info("wrote the trace to " + file_.string());
}

}  // namespace conclave
