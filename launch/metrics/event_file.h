#pragma once

#include "core/util/json.h"

namespace conclave {

// Writes a run's metrics for TensorBoard. Each start or resume adds a file to the folder.
class EventFile {
 public:
  // Tells TensorBoard to discard what earlier files recorded after step `completed_steps`.
  EventFile(const Path& folder, int64_t completed_steps);

  // Writes the numbers in one line of metrics.jsonl as scalars.
  void append(const Json& line);

 private:
  void write_event(int64_t step, const std::string& contents);

  OutputFile file_;
};

}  // namespace conclave
