#pragma once

#include <span>
#include <string>

#include "tests/simulator/gpu/counts.h"

namespace conclave::simulator {

// While it exists, it checks each load and store of the running kernel, and makes the blocks that
// the kernel uses accessible. Its destructor checks the accesses for races with other streams, and
// counts them.
class KernelAccesses {
 public:
  // `own` is the only host memory that the kernel may use: its arguments, its shared memory and its
  // lanes' stacks.
  KernelAccesses(std::string kernel, std::span<const std::byte> own, Count bytes);
  ~KernelAccesses();
  KernelAccesses(const KernelAccesses&) = delete;
  KernelAccesses& operator=(const KernelAccesses&) = delete;

  // True only while a lane runs. The linker may give any caller the instrumented copy of an inline
  // function, and those accesses must not be checked.
  static inline bool is_checking = false;

 private:
  Count bytes_;
};

}  // namespace conclave::simulator
