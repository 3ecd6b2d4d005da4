#pragma once

// An export's proof: its files are read back, and compared with the model that they were written
// from.

#include "core/data/tokens/sequences.h"
#include "core/formats/export.h"
#include "launch/run/stored_model.h"

namespace conclave {

// Why this host cannot run the model beside its export, or nothing if it can.
std::string why_too_large(const Config& config);

using Tolerance = std::function<double(const ForeignTensor& tensor, double magnitude)>;

// The first tensor in which two forms of a model differ by more than `allowed` gives for the
// magnitude of its values, or nothing. It holds a few megabytes at a time.
std::string first_difference(const TensorSource& ours, const TensorSource& theirs,
                             const Config& config, const TensorNames& names,
                             const Tolerance& allowed);

class ExportCheck {
 public:
  // Collective. Takes a few of the run's validation sequences, if they and the model are at hand.
  ExportCheck(const Job& job, const StoredModel& run);

  // Each of these reads the files at `path`, and fails if they are not the model. An adapter's
  // `base` needs its weights only if the losses are compared.
  void check_hugging_face(const ExportedModel& exported, const Path& path);
  void check_gguf(const ExportedModel& exported, const Path& path);
  void check_gguf_adapter(const ExportedModel& exported, const Path& path);
  void check_adapter(const ExportedModel& exported, const StoredModel& base, const Path& path);

  [[nodiscard]] Json result() const;
  [[nodiscard]] std::string in_words() const;

 private:
  void check_whole(const ExportedModel& exported, const TensorNames& names,
                   const ForeignWeights& read, const Tolerance& rounding);
  void check_changes(const ExportedModel& exported, const TensorNames& names,
                     const TensorSource& read);
  void compare_losses(const Config& config, const TensorSource& read, ElementType type);

  const StoredModel& run_;
  std::optional<Sequences> sequences_;
  std::string why_no_loss_;
  std::optional<double> kept_share_;  // of what training changed in the quantised matrices
  double run_loss_ = 0;
  double export_loss_ = 0;
};

}  // namespace conclave
