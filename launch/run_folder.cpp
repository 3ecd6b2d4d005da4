#include "launch/run_folder.h"

#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <thread>

#include "core/formats/checkpoint.h"
#include "core/util/json.h"
#include "core/util/stopwatch.h"
#include "launch/config/print.h"
#include "launch/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr int run_folder_version = 1;

// The first of `path.suffix`, `path.suffix-2`, ... that is free.
Path unused_name(const Path& path, const std::string& suffix) {
  Path name = concat(path.string(), ".", suffix);
  for (int n = 2; fs::exists(name); ++n) name = concat(path.string(), ".", suffix, "-", n);
  return name;
}

// A line that was cut short by a crash is dropped too.
std::string metrics_up_to(const Path& file, int64_t step) {
  std::string kept;
  std::ifstream input(file);
  for (std::string line; std::getline(input, line);) {
    const Json fields = Json::parse(line, nullptr, false);
    if (fields.contains("step") && fields["step"] <= step) kept += line + "\n";
  }
  return kept;
}

}  // namespace

void check_run_version(const Path& run) {
  const Path file = run / "run.json";
  if (!fs::exists(file)) return;
  const Json fields = Json::parse(read_file(file, 1 << 20), nullptr, false);
  if (fields.contains("version") && fields["version"] > run_folder_version) {
    reject(file.string(), ": this run folder has format version ", fields["version"],
           ", and this program writes ", run_folder_version, "; use a newer Conclave");
  }
}

FileHandle lock_folder(const Path& folder) {
  FileHandle lock(nullptr, std::fclose);
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error) lock.reset(std::fopen((folder / ".lock").c_str(), "ae"));
  if (!error && !lock) error.assign(errno, std::generic_category());
  if (error) reject("output: cannot write to ", folder.string(), ": ", error.message());
  // The system drops the lock when the process ends, however it ends.
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) reject("output: another job is writing to ", folder.string());
    log::warn(concat("cannot lock ", folder.string(), ", so nothing keeps a second job out of it"));
  }
  return lock;
}

RunFolder::RunFolder(Path path) : path_(std::move(path)), lock_(lock_folder(path_)) {
  check_run_version(path_);
}

void RunFolder::begin(const Config& config, int64_t step, const std::vector<Path>& damaged) {
  for (const Path& checkpoint : damaged) {
    const Path aside = unused_name(checkpoint, "damaged");
    fs::rename(checkpoint, aside);
    log::warn(concat("moved ", checkpoint.filename().string(), " to ", aside.string()));
  }
  remove_draft_checkpoints(path_);

  const Path metrics = path_ / "metrics.jsonl";
  if (step == 0 && fs::exists(metrics) && !fs::is_empty(metrics)) {
    const Path aside = unused_name(metrics, "old");
    fs::rename(metrics, aside);
    log::warn(concat("no checkpoint to resume from; the earlier metrics are in ", aside.string()));
  }
  write_file(metrics, metrics_up_to(metrics, step));
  metrics_ = std::make_unique<OutputFile>(metrics, OutputFile::Mode::append);
  events_ = std::make_unique<EventFile>(path_ / "tensorboard", step);
  write_file(path_ / "run.json",
             to_line({{"format", "conclave-run"}, {"version", run_folder_version}}) + "\n");
  write_file(path_ / "config.yaml", to_yaml(config));
}

void RunFolder::append_metrics(const Json& line) {
  metrics_->write(to_line(line) + "\n");
  events_->append(line);
}

void RunFolder::sync_metrics() { metrics_->sync(); }

void check_shared(const Job& job, const Path& run) {
  constexpr double patience = 3;  // seconds: a network file system may show a new file late
  const Path probe = run / broadcast_text(*job.world(), concat(".probe-", std::random_device()()));
  std::optional<OutputFile> written;
  job.together([&] {
    if (job.is_leader()) written.emplace(probe).sync();
  });
  std::string complaint;
  job.patiently([&] {
    for (const Stopwatch waiting;
         access(probe.c_str(), F_OK) != 0 && waiting.seconds() < patience;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    if (access(probe.c_str(), F_OK) == 0 && access(run.c_str(), W_OK) == 0) return;
    complaint = concat("output: ", run.string(), " is not shared with host ", job.host().name,
                       ". Put the run folder on a file system that all hosts can write to");
  });
  if (written) fs::remove(probe);
  complaint = job.first_complaint(complaint);
  if (!complaint.empty()) throw AgreedError(complaint);
}

}  // namespace conclave
