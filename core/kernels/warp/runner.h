#pragma once

#include <variant>

#include "core/kernels/warp/router.h"

namespace conclave::warp {

using Kernel = std::variant<RouterForward, RouterLosses, RouterBackward>;

// Something that can execute warp kernels on the memory that their pointers name.
class Runner {
 public:
  virtual ~Runner() = default;

  // Calls the kernel for each warp index in [0, warps), in any order.
  virtual void run(const Kernel& kernel, int64_t warps) const = 0;

  // How many rows a warp should take where it also keeps partial sums over them.
  [[nodiscard]] virtual int64_t rows_per_warp() const = 0;
};

}  // namespace conclave::warp
