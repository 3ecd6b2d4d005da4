#pragma once

// What came with a published model and was not trained leaves with its exports.

#include "core/formats/export.h"
#include "launch/run/stored_model.h"

namespace conclave {

class ExportSource {
 public:
  enum class Wanted : std::uint8_t { record, files, files_and_tensors };

  // Collective. Opens the model that `stored` descends from, if more is wanted than its record has.
  // `moved` is where that is now, or empty. Without it, its files are left out with a warning, and
  // wanting its tensors is an error.
  ExportSource(const Job& job, const StoredModel& stored, Wanted wanted, const std::string& moved);

  // Writes the licence, and those of the tokenizer's files that are true of the exported one.
  void copy_files(const Tokenizer& exported, const Path& folder) const;

  Provenance record;
  WeightTensors untrained;

 private:
  bool keeps_towers_;
  std::optional<StoredModel> model_;
};

}  // namespace conclave
