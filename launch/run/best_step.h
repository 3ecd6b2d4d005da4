#pragma once

#include "core/util/json.h"

namespace conclave {

// Follows a run's validations. A step is better if its val_score is higher, or without scores if
// its val_loss is lower.
struct BestStep {
  // Takes a line of metrics. Returns whether it is the best so far.
  bool note(const Json& line) {
    const bool has_score = line.contains("val_score");
    const char* key = has_score ? "val_score" : "val_loss";
    if (!line.contains(key)) return false;
    const double value = line[key].is_number() ? line[key].get<double>() : NAN;
    const bool is_better =
        std::isfinite(value) && (measure != key || (has_score ? value > best : value < best));
    if (is_better)
      *this = {line["step"], key, value};
    else
      ++since;
    return is_better;
  }

  int64_t step = 0;
  std::string measure;
  double best = 0;
  int64_t since = 0;  // validations that were no better
};

}  // namespace conclave
