#pragma once

// Expands a sweep's YAML file into its list of runs (points). docs/experiments.md has the format.

#include <optional>

#include "launch/config/settings.h"

namespace conclave {

enum class SweepKind : std::uint8_t { settings, strong_scaling, weak_scaling, equal_compute };

struct Assignment {
  std::string key;
  std::string value;  // YAML
  std::string origin;
  bool is_blank = false;  // the value was omitted, and not written as null

  [[nodiscard]] std::string text() const { return key + "=" + (is_blank ? "" : value); }
};

struct SweepPoint {
  std::string label;   // the same for points that differ only in their seed
  std::string folder;  // made from the label and seed, or kept from an earlier run of the sweep
  int64_t ranks = 1;
  std::vector<Assignment> assignments;  // later ones win
};

struct Sweep {
  Path config;
  Path output;
  SweepKind kind = SweepKind::settings;
  std::optional<int64_t> threads;
  std::optional<int64_t> slots;  // how many points run at a time
  bool has_branches = true;
  std::vector<std::string> mpirun_options;
  std::vector<std::string>
      swept_keys;  // those of the configuration that the points set, but `seed`
  std::vector<SweepPoint> points;
};

// An unknown key is an InputError that gives its line. The points' configs are not validated here.
Sweep read_sweep(const Path& file, const std::vector<std::string>& overrides);

}  // namespace conclave
