// Implements TempPaths and AtomicOutput (files.h). A draft NAME.TAG.partial has a lock file
// .NAME.TAG.lock beside it. The writer takes an flock on that file, and then writes its host name
// into it.

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <mutex>
#include <random>
#include <regex>
#include <set>

#include "core/util/files.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

struct Registry {
  std::mutex mutex;
  std::set<const std::vector<Path>*> scratches;
};

// Never destroyed, since a signal may come while the process exits.
Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

// Retries, because a writer may add files to a folder while it is being removed.
void remove_in_order(const std::vector<Path>& paths) {
  for (const Path& path : paths) {
    std::error_code error;
    for (int tries = 0; tries == 0 || (error && tries < 4); ++tries) fs::remove_all(path, error);
    if (error) return;
  }
}

std::string lock_mark() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return concat("conclave-draft 1 ", host.data(), "\n");
}

Path lock_of(const Path& draft) {
  return draft.parent_path() / concat(".", draft.stem().string(), ".lock");
}

bool is_untouched_for_a_day(const Path& path) {
  const auto is_old = [](const Path& one) {
    return fs::file_time_type::clock::now() - fs::last_write_time(one) > std::chrono::hours(24);
  };
  if (!fs::exists(path)) return true;
  return is_old(path) &&
         (!fs::is_directory(path) || std::all_of(fs::directory_iterator(path), {}, is_old));
}

// Whether the draft's writer has died. On some file systems locks are local to a host, so a free
// lock proves this only for a draft from this host. Other drafts must be untouched for a day.
bool is_abandoned(const Path& draft) {
  const Path lock_file = lock_of(draft);
  if (fs::exists(lock_file)) {
    const bool is_from_here = read_file(lock_file, 1000) == lock_mark();
    const FileHandle lock(std::fopen(lock_file.c_str(), "r+e"), std::fclose);
    if (!lock) return false;
    const bool is_free = flock(fileno(lock.get()), LOCK_EX | LOCK_NB) == 0;
    if (!is_free && errno == EWOULDBLOCK) return false;
    if (is_free && is_from_here) return true;
  }
  return is_untouched_for_a_day(draft) && is_untouched_for_a_day(lock_file);
}

// Removes abandoned drafts of `target`, and those of other targets in the same folder whose lock
// file has Conclave's mark.
void remove_abandoned_drafts(const Path& target) {
  const std::regex draft_name(R"((.+)\.[0-9a-f]{1,8}\.partial)");
  const std::regex lock_name(R"(\.((.+)\.[0-9a-f]{8})\.lock)");
  const Path folder = target.parent_path();
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    try {
      const std::string name = entry->path().filename();
      Path draft;
      if (std::smatch parts; std::regex_match(name, parts, lock_name)) {
        if (parts.str(2) == target.filename() ||
            read_file(entry->path(), 1000).starts_with("conclave-draft 1 ")) {
          draft = folder / (parts.str(1) + ".partial");
        }
      } else if (std::regex_match(name, parts, draft_name) && parts.str(1) == target.filename()) {
        draft = entry->path();
      }
      if (!draft.empty() && is_abandoned(draft)) remove_in_order({draft, lock_of(draft)});
    } catch (const std::runtime_error&) {
      continue;  // a draft that cannot be inspected may still be in use
    }
  }
}

}  // namespace

TempPaths::TempPaths(std::vector<Path> paths) : paths_(std::move(paths)) {
  const std::lock_guard held(registry().mutex);
  registry().scratches.insert(&paths_);
}

TempPaths::~TempPaths() {
  const std::lock_guard held(registry().mutex);
  remove_in_order(paths_);
  registry().scratches.erase(&paths_);
}

void TempPaths::rename_to(const Path& target) const {
  const std::lock_guard held(registry().mutex);
  std::error_code error;
  fs::rename(path(), target, error);
  if (error) fail_to("write", target, error);
}

void TempPaths::remove_all_on_signal() {
  registry().mutex.lock();
  for (const std::vector<Path>* paths : registry().scratches) remove_in_order(*paths);
}

AtomicOutput::AtomicOutput(const Path& target, const std::string& option) {
  with_output_path(target, option, [&] {
    target_ = fs::weakly_canonical(fs::absolute(target));
    if (!target_.has_filename()) target_ = target_.parent_path();
    if (fs::exists(target_) && !fs::is_empty(target_)) {
      reject(option, ": ", target.string(), " exists already; remove it, or choose another name");
    }
    fs::create_directories(target_.parent_path());
    remove_abandoned_drafts(target_);
    const Path draft = concat(target_.string(), ".", std::hex, std::setfill('0'), std::setw(8),
                              std::random_device()(), ".partial");
    scratch_.emplace(std::vector{draft, lock_of(draft)});
    lock_.reset(std::fopen(lock_of(draft).c_str(), "we"));
    if (!lock_) fail_to("write", draft, last_error());
    if (flock(fileno(lock_.get()), LOCK_EX) != 0) return;
    const std::string mark = lock_mark();
    if (write(fileno(lock_.get()), mark.data(), mark.size()) < 0) {
      fail_to("write", draft, last_error());
    }
  });
}

void AtomicOutput::publish() const {
  with_retries([&] {
    if (fs::is_directory(path())) sync_folder(path());
    if (fs::exists(target_) && fs::is_empty(target_)) fs::remove(target_);
    scratch_->rename_to(target_);
  });
  sync_folder(target_.parent_path());
}

}  // namespace conclave
