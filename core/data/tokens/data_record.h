#pragma once

// What a checkpoint knows of a run's data: enough to tell that it has changed, and to let each
// source go on from its own position.

#include <cstdint>
#include <string>
#include <vector>

namespace conclave {

struct DataIdentity {
  int64_t tokens = 0;
  uint64_t checksum = 0;  // Corpus::sampled_checksum

  bool operator==(const DataIdentity&) const = default;
};

struct SourceRecord {
  std::string path;       // of its first entry in data.train
  DataIdentity identity;  // without tokens if the checkpoint is too old to say
  double weight = 1;      // 0 for one that has left the mix, and may come back
  int64_t start = 0;      // as in WeightedCorpus
  int64_t order = 0;
};

struct DataRecord {
  int64_t mix_start = 0;              // the sequences that had been taken when this mix began
  std::vector<SourceRecord> sources;  // those in the mix come first
  DataIdentity validation;

  [[nodiscard]] std::vector<double> weights() const;  // of those in the mix

  // Makes this the sequel of `earlier`, from which `sequences` have been taken. A source is known
  // by its contents, or else by its path, and one that is new starts at its beginning.
  void go_on_from(DataRecord earlier, int64_t sequences);
};

}  // namespace conclave
