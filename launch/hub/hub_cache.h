#pragma once

#include "core/util/files.h"
#include "launch/hub/hub_client.h"
#include "launch/hub/hub_name.h"

namespace conclave {

// One repository's part of Hugging Face's cache, with huggingface_hub's layout and locks:
//   blobs/ETAG              a file's contents; ETAG.incomplete while it is downloaded
//   snapshots/COMMIT/FILE   a relative link to the blob
//   refs/REVISION           the commit
//   .no_exist/COMMIT/FILE   marks a file that the commit lacks
class HubCache {
 public:
  explicit HubCache(const HubName& name);

  [[nodiscard]] Path snapshot(const std::string& commit) const;

  // The commit that `revision` is, or last stood for.
  [[nodiscard]] std::optional<std::string> commit_of(const std::string& revision) const;
  void record_commit(const std::string& revision, const std::string& commit) const;

  [[nodiscard]] bool is_marked_absent(const std::string& commit, const std::string& file) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

  // Puts `files` into their snapshot, in order, and downloads or resumes those that have no blob.
  // Throws a StorageError before it starts if the disk has no room for them. `label` names the
  // download beside its progress.
  void store(HubClient& client, const std::vector<HubFile>& files, const std::string& label) const;

 private:
  [[nodiscard]] Path blob(const HubFile& file) const;
  [[nodiscard]] Path partial_blob(const HubFile& file) const;
  [[nodiscard]] bool has_blob(const HubFile& file) const;
  [[nodiscard]] int64_t bytes_held(const HubFile& file) const;
  void download_blob(HubClient& client, const HubFile& file, const HubClient::Sink& progress) const;
  void link(const HubFile& file) const;

  Path folder_;
  Path locks_;
};

}  // namespace conclave
