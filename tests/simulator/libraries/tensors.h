#pragma once

// The simulated GPU is a device of LibTorch's, of the type that it keeps for outside back ends. So
// LibTorch tells its tensors from the host's, and hands the simulator every operation on them.

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include "tests/simulator/gpu/counts.h"
#include "tests/simulator/gpu/memory.h"

namespace c10 {
class OperatorHandle;
}

namespace conclave::simulator {

// A device tensor as a kernel knows it: by its address, without owning the memory.
struct Operand {
  Operand(const at::Tensor& tensor, bool writes);

  // Checks the access, and adds its size to a count.
  void use(std::string_view who, Count counted) const;

  at::Tensor values;  // a CPU tensor on the same memory
  Access access;
};

bool is_pinned(const void* address);

// Runs any operation as one launch, with LibTorch's CPU kernel for it.
void run_on_cpu_kernel(const c10::OperatorHandle& operation, torch::jit::Stack* stack);

}  // namespace conclave::simulator
