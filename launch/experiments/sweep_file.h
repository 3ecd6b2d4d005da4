#pragma once

// SWEEP.yaml, as the list of runs that it stands for. docs/experiments.md describes it.

#include <optional>

#include "launch/config/settings.h"

namespace conclave {

enum class SweepKind : std::uint8_t { settings, strong_scaling, weak_scaling, equal_compute };

struct Assignment {
  std::string key;
  std::string value;  // YAML
  std::string origin;
  bool is_blank = false;  // null because nothing was written

  [[nodiscard]] std::string text() const { return key + "=" + (is_blank ? "" : value); }
};

struct SweepPoint {
  std::string label;   // the same for points that differ only in their seed
  std::string folder;  // follows from the label and seed, unless the stored sweep has another
  int64_t ranks = 1;
  std::vector<Assignment> assignments;  // later ones win
};

struct Sweep {
  Path config;
  Path output;
  SweepKind kind = SweepKind::settings;
  std::optional<int64_t> threads;
  std::vector<std::string> mpirun_options;
  std::vector<SweepPoint> points;
};

// Refuses unknown keys, with their line. Whether a point's settings fit together is left open.
Sweep read_sweep(const Path& file, const std::vector<std::string>& overrides);

}  // namespace conclave
