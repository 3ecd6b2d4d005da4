#include "launch/run/run_folder.h"

#include <unistd.h>

#include <random>
#include <thread>

#include "core/formats/checkpoint.h"
#include "core/util/json.h"
#include "core/util/stopwatch.h"
#include "launch/config/print.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr int run_folder_version = 1;

// Renames `path` to the first free name of `path.suffix`, `path.suffix-2`, ..., and returns it.
Path move_aside(const Path& path, const std::string& suffix) {
  Path name;
  with_retries([&] {
    name = concat(path.string(), ".", suffix);
    for (int n = 2; fs::exists(name); ++n) name = concat(path.string(), ".", suffix, "-", n);
    fs::rename(path, name);
  });
  return name;
}

bool is_present(const Path& path) {
  bool found = false;
  with_retries([&] { found = fs::exists(path); });
  return found;
}

// Reads one of the run folder's own files, or returns "" if it is missing. A failure to read it is
// a StorageError, because the user did not supply this path.
std::string contents_of(const Path& file) {
  std::string text;
  with_retries([&] {
    try {
      if (fs::exists(file)) text = read_file(file, INT64_MAX);
    } catch (const BadPath& error) {
      fail_to("read", file, error.code);
    }
  });
  return text;
}

// Calls visit(text, fields) for each line of metrics, skipping a line that a crash cut short.
void for_each_line(const std::string& metrics,
                   const std::function<void(const std::string&, const Json&)>& visit) {
  std::istringstream input(metrics);
  for (std::string line; std::getline(input, line);) {
    Json fields;
    try {
      fields = with_json<Json>(line, "", [](const Json& parsed) { return parsed; });
    } catch (const InputError&) {
      continue;
    }
    if (fields.contains("step") && fields["step"].is_number()) visit(line, fields);
  }
}

std::string metrics_up_to(const Path& file, int64_t step) {
  std::string kept;
  for_each_line(contents_of(file), [&](const std::string& line, const Json& fields) {
    if (fields["step"] <= step) kept += line + "\n";
  });
  return kept;
}

}  // namespace

Json read_changes(const Path& run) {
  const Path file = run / "run.json";
  if (!is_present(file)) return Json::array();
  return with_json_file<Json>(file, [&](const Json& fields) {
    if (fields.contains("version") && whole_number(fields["version"]) > run_folder_version) {
      reject(file.string(), ": this run folder has format version ", fields["version"],
             ", and this program writes ", run_folder_version, "; use a newer Conclave");
    }
    Json changes = Json::array();
    for (const Json& change : fields.value("changes", Json::array())) {
      changes.push_back({{"step", whole_number(change.at("step"))},
                         {"key", change.at("key").get<std::string>()},
                         {"from", change.at("from")},
                         {"to", change.at("to")}});
    }
    return changes;
  });
}

RunFolder::RunFolder(Path path)
    : path_(std::move(path)), lock_(path_), changes_(read_changes(path_)) {}

void RunFolder::tidy() const {
  std::ranges::for_each(prune_checkpoints(path_), log::warn);
  std::error_code ignored;
  for (fs::directory_iterator entry(path_, ignored), end; entry != end; entry.increment(ignored)) {
    if (entry->path().filename().string().starts_with(".probe-")) fs::remove(*entry, ignored);
  }
}

bool RunFolder::has_record() const { return is_present(path_ / "config.yaml"); }

void RunFolder::begin(const Config& config, int64_t step, const std::vector<Path>& damaged,
                      const std::vector<Change>& changes) {
  for (const Path& checkpoint : damaged) {
    log::warn(concat("moved ", checkpoint.filename().string(), " to ",
                     move_aside(checkpoint, "damaged").string()));
  }
  const Path metrics = path_ / "metrics.jsonl";
  if (step == 0 && !contents_of(metrics).empty()) {
    log::warn(concat("no checkpoint to resume from; the earlier metrics are in ",
                     move_aside(metrics, "old").string()));
  }
  replace_metrics(metrics_up_to(metrics, step));
  events_ = std::make_unique<EventFile>(path_ / "tensorboard", step);
  std::error_code ignored;
  routing_.clear();
  fs::remove(path_ / "routing.json", ignored);  // it describes an earlier last step

  std::erase_if(changes_.get_ref<Json::array_t&>(),
                [&](const Json& change) { return change["step"] > step; });
  for (const Change& change : changes) {
    changes_.push_back(
        {{"step", step + 1}, {"key", change.key}, {"from", change.before}, {"to", change.after}});
  }
  config_ = to_yaml(config);
  write_settings();
}

void RunFolder::write_settings() const {
  Json fields = {{"format", "conclave-run"}, {"version", run_folder_version}};
  if (!changes_.empty()) fields["changes"] = changes_;
  write_file(path_ / "run.json", to_line(fields) + "\n");
  write_file(path_ / "config.yaml", config_);
}

void RunFolder::replace_metrics(const std::string& text) {
  const Path file = path_ / "metrics.jsonl";
  write_file(file, text);
  auto writer = std::make_unique<OutputFile>(file, OutputFile::Mode::append);
  metrics_reader_ = std::make_unique<InputFile>(file);
  metrics_ = std::move(writer);
  metrics_bytes_ = std::ssize(text);
}

std::string RunFolder::written_metrics() const {
  std::string text(metrics_bytes_, '\0');
  metrics_reader_->read(0, text);
  return text;
}

void RunFolder::append_metrics(const Json& line) {
  restore_if_deleted();
  const std::string text = to_line(line) + "\n";
  metrics_->write(text);
  metrics_bytes_ += std::ssize(text);
  events_->append(line);
}

void RunFolder::sync_metrics() {
  restore_if_deleted();
  try {
    metrics_->sync();
  } catch (const StorageError&) {
    replace_metrics(written_metrics());
  }
}

void RunFolder::restore_if_deleted() {
  if (!metrics_) return;
  const bool lost_lock = lock_.is_lost();
  const bool lost_metrics = is_deleted(path_ / "metrics.jsonl");
  const bool lost_events = is_deleted(path_ / "tensorboard");
  if (!lost_lock && !lost_metrics && !lost_events && !is_deleted(path_ / "run.json") &&
      !is_deleted(path_ / "config.yaml")) {
    return;
  }
  log::warn(concat("files of ", path_.string(), " were deleted under this run; writing its ",
                   "settings and metrics again. Deleted checkpoints are lost"));
  std::string metrics;
  try {
    metrics = written_metrics();
  } catch (const std::runtime_error& error) {  // on NFS, another host can delete an open file
    log::warn(concat("the earlier metrics are lost: ", error.what()));
  }
  // Ignore ENOENT here: the deletion may still be in progress, and a later call restores the rest.
  try {
    if (lost_lock) lock_.renew();
    write_settings();
    if (!routing_.empty()) write_file(path_ / "routing.json", routing_);
    if (lost_metrics || lost_lock) replace_metrics(metrics);
    if (!lost_events) return;
    events_ = std::make_unique<EventFile>(path_ / "tensorboard", 0);
    for_each_line(metrics, [&](const std::string&, const Json& line) { events_->append(line); });
  } catch (const StorageError& error) {
    if (error.code != std::errc::no_such_file_or_directory) throw;
  } catch (const BadPath& error) {
    if (error.code != std::errc::no_such_file_or_directory) throw;
  }
}

Json RunFolder::validations_up_to(int64_t step, const std::vector<Change>& changes) const {
  Json found = Json::array();
  if (std::ranges::any_of(changes, decides_validation, &Change::key)) return found;
  int64_t first = 0;
  for (const Json& change : changes_) {
    if (change["step"] <= step && decides_validation(change["key"])) first = change["step"];
  }
  for_each_line(contents_of(path_ / "metrics.jsonl"), [&](const std::string&, const Json& line) {
    for (const char* key : {"val_score", "val_loss"}) {
      if (line["step"] < first || line["step"] > step || !line.contains(key)) continue;
      const bool is_saved = is_present(checkpoint_folder(path_, line["step"]));
      return found.push_back({{"step", line["step"]}, {key, line[key]}, {"is_saved", is_saved}});
    }
  });
  return found;
}

Json RunFolder::line_awaiting_validation(int64_t step) const {
  Json found;
  for_each_line(contents_of(path_ / "metrics.jsonl"), [&](const std::string&, const Json& line) {
    if (line["step"] == step && line.contains("validation_interrupted")) found = line;
  });
  return found;
}

void RunFolder::complete_validation(Json& line, const Json& fields) const {
  const int64_t step = line["step"];
  line.erase("validation_interrupted");
  line.update(fields);
  const Path file = path_ / "metrics.jsonl";
  write_file(file, metrics_up_to(file, step - 1) + to_line(line) + "\n");
  Json event = fields;
  event["step"] = step;
  EventFile(path_ / "tensorboard", step).append(event);
}

void RunFolder::write_routing(const Json& record) {
  if (record.is_null()) return;
  routing_ = to_line(record) + "\n";
  write_file(path_ / "routing.json", routing_);
}

void check_shared(const Job& job, const Path& run) {
  constexpr double patience = 3;  // seconds: a network file system may show a new file late
  const Path probe = run / broadcast_text(*job.world(), concat(".probe-", std::random_device()()));
  std::optional<TempPaths> written;
  job.run_on_all_ranks([&] {
    if (!job.is_leader()) return;
    written.emplace(std::vector{probe});
    with_output_path(run, "output", [&] { OutputFile(probe).sync(); });
  });
  std::string message;
  job.run_with_heartbeat([&] {
    for (const Stopwatch waiting; !job.is_leader();) {
      if (access(probe.c_str(), F_OK) == 0 && access(run.c_str(), W_OK) == 0) return;
      const std::error_code error = last_error();
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      if (waiting.seconds() < patience) continue;
      if (!is_bad_path(error)) fail_to("use", run, error);
      message = concat("output: ", run.string(), " is not shared with host ", job.host().name,
                       ". Put the run folder on a file system that all hosts can write to");
      return;
    }
  });
  message = job.first_error(message);
  if (!message.empty()) throw AgreedError(message);
}

}  // namespace conclave
