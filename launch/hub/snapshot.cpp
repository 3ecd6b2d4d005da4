#include "launch/hub/snapshot.h"

#include "core/util/json.h"
#include "launch/hub/hub_settings.h"
#include "launch/hub/model_files.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr int most_download_tries = 6;
constexpr const char* how_to_log_in = "log in with `hf auth login` or set HF_TOKEN";

// A mistyped path looks like a Hub name, so a name that leads nowhere is reported as both.
template <class... Parts>
[[noreturn]] void reject_as_unknown(const HubName& name, const Parts&... parts) {
  reject(name.text, ": no such folder, and ", parts...);
}

[[noreturn]] void explain(const HubName& name, const HubRefusal& refusal) {
  const std::string said = concat(" The Hub's answer: ", refusal.what());
  if (refusal.code == "GatedRepo") {
    reject(name.text, ": this model is gated. Ask for access at ", hub_endpoint(), "/",
           name.repository, ", and then ", how_to_log_in, ".", said);
  }
  if (refusal.code == "RevisionNotFound") {
    reject_as_unknown(name, "the Hub's ", name.repository, " has no revision ", name.revision,
                      ". Give a branch, a tag or a commit after the @.", said);
  }
  if (refusal.code == "EntryNotFound") {
    reject_as_unknown(name, "this repository on the Hub lacks a file of a transformers model. ",
                      "Choose one with a config.json and weights in safetensors.", said);
  }
  reject_as_unknown(name, "the Hub gives no model of this name. Check the spelling; if the model ",
                    "is private, ", how_to_log_in, ".", said);
}

[[noreturn]] void explain(const HubName& name, const StorageError& error) {
  const bool is_full = error.code.value() == ENOSPC || error.code.value() == EDQUOT;
  const std::string message =
      concat(name.text, ": ", error.what(), is_full ? ". Free some space, or set" : ". Set",
             " HF_HUB_CACHE to a folder ", is_full ? "on another disk" : "that you can write to");
  if (is_bad_path(error.code)) throw InputError(message);
  throw StorageError(message, error.code);
}

// `missing` names the file for want of which the Hub is needed.
void with_advice(const HubName& name, const std::string& missing,
                 const std::function<void()>& action) try {
  action();
} catch (const HubRefusal& refusal) {
  explain(name, refusal);
} catch (const HubUnreachable& error) {
  reject_as_unknown(name, "the Hub cannot be asked for it (", error.what(), "). The cache in ",
                    hub_cache_folder().string(), " lacks ",
                    missing.empty() ? "some of its files" : "its " + missing,
                    ". Check the path, or fetch the model where the Hub can be reached");
} catch (const StorageError& error) {
  explain(name, error);
} catch (const fs::filesystem_error& error) {
  explain(name, StorageError(error));
}

// Collects the files of one commit that the cache lacks, so that they are downloaded together.
class Fetch {
 public:
  Fetch(const HubName& name, HubClient& client, std::string commit)
      : name_(name), client_(client), cache_(name), commit_(std::move(commit)) {}

  [[nodiscard]] Path folder() const { return cache_.snapshot(commit_); }

  void require(const std::string& file) {
    if (!fs::exists(folder() / file)) lacking_.push_back(client_.describe(commit_, file));
  }

  // Returns whether the commit has this file.
  bool want(const std::string& file) try {
    if (!fs::exists(folder() / file) && cache_.is_marked_absent(commit_, file)) return false;
    require(file);
    return true;
  } catch (const HubRefusal& refusal) {
    if (refusal.status != 404) throw;
    // A mirror's bare 404 may not last, and a mark would hide the file from every tool for good.
    if (refusal.code == "EntryNotFound") cache_.mark_absent(commit_, file);
    return false;
  }

  // Downloads the index at once, since it names the other files.
  void require_weights() {
    const bool is_known_as_sharded =
        fs::exists(folder() / hub_index_file) && !fs::exists(folder() / hub_weights_file);
    if (!is_known_as_sharded && want(hub_weights_file)) return;
    Fetch index(name_, client_, commit_);
    if (!index.want(hub_index_file)) {
      reject(name_.text, ": the Hub has neither ", hub_weights_file, " nor ", hub_index_file,
             " for this model. Conclave reads weights only in safetensors: load the model in ",
             "transformers, call save_pretrained, and give that folder");
    }
    index.download(name_.text);
    for (const std::string& shard : shard_names(folder())) require(shard);
  }

  // Named templates are found only by listing their folder, which not every mirror can do.
  void want_named_templates() {
    std::string listing;
    try {
      listing = client_.list(commit_, hub_templates_folder);
    } catch (const HubRefusal&) {
      return;
    }
    with_json(listing, name_.text + ": the Hub's list of files", [&](const nlohmann::json& list) {
      for (const nlohmann::json& entry : list) {
        const std::string file = Path(entry.at("path").get<std::string>()).filename();
        if (is_template_name(file)) want(concat(hub_templates_folder, "/", file));
      }
    });
  }

  [[nodiscard]] const std::vector<HubFile>& lacking() const { return lacking_; }

  void download(const std::string& label) {
    cache_.store(client_, std::exchange(lacking_, {}), label);
  }

 private:
  const HubName& name_;
  HubClient& client_;
  HubCache cache_;
  std::string commit_;
  std::vector<HubFile> lacking_;
};

// The commit that the Hub has for a model whose snapshot is whole, or nullopt if that snapshot is
// to be used as it is. The Hub gets one try, since waiting for it would gain little.
std::optional<std::string> current_commit(const HubName& name, const std::string& cached) {
  if (is_commit(name.revision) || !hub_offline_variable().empty()) return {};
  try {
    return HubClient(name.repository, 1).describe(name.revision, hub_config_file).commit;
  } catch (const std::runtime_error& error) {
    log::warn(concat(name.text, ": using the cached commit ", cached.substr(0, 7),
                     ", since the Hub did not say whether it is the latest (", error.what(), ")"));
    return {};
  }
}

void fetch_commit(const HubName& name, HubClient& client, const std::string& commit,
                  bool with_weights, const std::function<void(const Path&)>& check) {
  Fetch fetch(name, client, commit);
  fetch.require(hub_config_file);
  fetch.download(name.text);
  check(fetch.folder() / hub_config_file);
  for (const std::string_view file : hub_optional_files) {
    if (fetch.want(std::string(file)) && file == hub_template_file) fetch.want_named_templates();
  }
  if (with_weights) fetch.require_weights();
  if (!fetch.lacking().empty()) {
    int64_t bytes = 0;
    for (const HubFile& file : fetch.lacking()) bytes += file.size;
    log::info(concat("fetching ", plural(std::ssize(fetch.lacking()), "file"), " of ", name.text,
                     " (", as_bytes(bytes), ") into ", hub_cache_folder().string()));
  }
  fetch.download(name.text);
}

// Adds the optional files that another tool left out of a whole snapshot. The model works without
// them, so a read-only cache or a failing Hub is only worth a warning.
void add_optional_files(const HubName& name, const std::string& commit) try {
  HubClient client(name.repository, 1);
  fetch_commit(name, client, commit, false, [](const Path& /*config*/) {});
} catch (const std::runtime_error& error) {
  log::warn(concat(name.text, ": using only the files that are cached (", error.what(), ")"));
}

}  // namespace

Snapshot fetch_snapshot(const HubName& name, bool with_weights,
                        const std::function<void(const Path& config)>& check) {
  const HubCache cache(name);
  Snapshot snapshot;
  std::string missing = hub_config_file;
  with_advice(name, missing, [&] {
    snapshot.commit = cache.commit_of(name.revision).value_or("");
    if (!snapshot.commit.empty())
      missing = first_missing_file(cache, snapshot.commit, with_weights);
  });
  with_advice(name, missing, [&] {
    HubClient client(name.repository, most_download_tries);
    const std::optional<std::string> current =
        missing.empty() ? current_commit(name, snapshot.commit)
                        : client.describe(name.revision, hub_config_file).commit;
    if (missing.empty() && (!current || current == snapshot.commit)) {
      check(cache.snapshot(snapshot.commit) / hub_config_file);
      if (current) add_optional_files(name, *current);
    } else {
      snapshot.commit = *current;
      fetch_commit(name, client, *current, with_weights, check);
      // The revision moves last, so that an earlier snapshot serves until this one is whole.
      cache.record_commit(name.revision, *current);
    }
    snapshot.files = model_files(cache.snapshot(snapshot.commit), with_weights);
  });
  return snapshot;
}

Path fetch_same_snapshot(const HubName& name, const Snapshot& snapshot, const std::string& label) {
  HubClient client(name.repository, most_download_tries);
  Fetch fetch(name, client, snapshot.commit);
  with_advice(name, "", [&] {
    for (const std::string& file : snapshot.files) fetch.require(file);
    if (fetch.lacking().empty()) return;
    fetch.download(label);
    HubCache(name).record_commit(name.revision, snapshot.commit);
  });
  return fetch.folder();
}

}  // namespace conclave
