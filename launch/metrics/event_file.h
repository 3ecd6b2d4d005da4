#pragma once

#include "core/util/json.h"

namespace conclave {

// A run's metrics for TensorBoard. Each start of the run adds a file to the folder.
class EventFile {
 public:
  // Tells readers to forget what earlier files have from after `completed_steps`.
  EventFile(const Path& folder, int64_t completed_steps);

  // Takes a line of metrics.jsonl.
  void append(const Json& line);

 private:
  void write_event(int64_t step, const std::string& contents);

  OutputFile file_;
};

}  // namespace conclave
