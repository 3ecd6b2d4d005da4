#pragma once

#include <cstdint>

namespace conclave {

// An endless list of training sequences of one length, T. What is at an index depends on nothing
// but that index, so any rank can read any part, from any thread.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Writes sequences [first, first + count) to `inputs` and `targets`, each [count, T].
  virtual void read(int64_t first, int64_t count, int32_t* inputs, int32_t* targets) const = 0;
};

}  // namespace conclave
