#include "launch/hub/hub_model.h"

#include "launch/hub/hub_settings.h"
#include "launch/hub/snapshot.h"

namespace conclave {
namespace {

// Collective. Like run_with_heartbeat, but a failing Hub or disk also ends the job in good order.
void run_download(const Job& job, const std::function<void()>& action) {
  std::string failure;
  job.run_with_heartbeat([&] {
    try {
      action();
    } catch (const InputError&) {
      throw;
    } catch (const std::runtime_error& error) {
      failure = error.what();
    }
  });
  failure = job.first_error(failure);
  if (!failure.empty()) throw AgreedFailure(failure);
}

// Collective. Returns the leader's snapshot.
Snapshot share(const Job& job, const Snapshot& own) {
  std::string text = own.commit;
  for (const std::string& file : own.files) text += " " + file;
  std::istringstream words(broadcast_text(*job.world(), text));
  Snapshot shared;
  words >> shared.commit;
  for (std::string file; words >> file;) shared.files.push_back(file);
  return shared;
}

// Collective. Whether no lower rank on this host names the same cache.
bool is_first_at_its_cache(const Job& job) {
  const int rank = job.world()->rank();
  const std::string own = concat(job.host().numbers[rank], hub_cache_folder());
  const std::vector<std::string> all = gather_texts(*job.world(), own);
  return std::ranges::find(all, own) - all.begin() == rank;
}

}  // namespace

bool is_hub_model_name(const std::string& name) {
  const std::optional<HubName> parsed = parse_hub_name(name);
  const size_t slash = parsed ? parsed->repository.find('/') : std::string::npos;
  std::error_code ignored;
  return slash != std::string::npos &&
         !std::filesystem::is_directory(name.substr(0, slash), ignored);
}

Path fetch_hub_model(const Job& job, const std::string& name, HubFiles files,
                     const std::function<void(const Path& config)>& check) {
  const HubName parsed = parse_hub_name(name).value();
  Snapshot snapshot;
  run_download(job, [&] {
    if (job.is_leader()) snapshot = fetch_snapshot(parsed, files == HubFiles::everything, check);
  });
  snapshot = share(job, snapshot);

  // Ranks that share the leader's cache now find everything there. Hosts that share another cache
  // take turns at its locks, so each file is still downloaded once.
  const std::string label = concat(name, " (rank ", job.world()->rank(), ")");
  const bool is_first = is_first_at_its_cache(job);
  Path folder;
  for (const bool has_turn : {is_first, !is_first}) {
    run_download(job, [&] {
      if (has_turn) folder = fetch_same_snapshot(parsed, snapshot, label);
    });
  }
  return folder;
}

}  // namespace conclave
