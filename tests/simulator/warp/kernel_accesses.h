#pragma once

#include <span>
#include <string>

namespace conclave::simulator {

// While it lives, it checks each load and store of the kernel that is running, and lets it into the
// blocks that it uses. Afterwards it checks their order against other streams, and counts them.
class KernelAccesses {
 public:
  // `own` is the only host memory that the kernel may use: its arguments and its lanes' stacks.
  KernelAccesses(std::string kernel, std::span<const std::byte> own);
  ~KernelAccesses();
  KernelAccesses(const KernelAccesses&) = delete;
  KernelAccesses& operator=(const KernelAccesses&) = delete;

  // True only while a lane runs. The linker may hand anybody a checked copy of an inline function.
  static inline bool is_checking = false;
};

}  // namespace conclave::simulator
