#pragma once

// The simulated GPU is a LibTorch PrivateUse1 device. So LibTorch distinguishes its tensors from
// host tensors, and dispatches every operation on them to the simulator.

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include "tests/simulator/gpu/counts.h"
#include "tests/simulator/gpu/memory.h"

namespace c10 {
class OperatorHandle;
}

namespace conclave::simulator {

// A kernel's non-owning view of a device tensor.
struct Operand {
  Operand(const at::Tensor& tensor, bool writes);

  // Checks the access for bounds and races, and adds its bytes to the counter `counted`.
  void use(std::string_view who, Count counted) const;

  at::Tensor values;  // a CPU tensor on the same memory
  Access access;
};

bool is_pinned(const void* address);

// Runs any operation as one launch, with LibTorch's CPU kernel for it.
void run_on_cpu_kernel(const c10::OperatorHandle& operation, torch::jit::Stack* stack);

}  // namespace conclave::simulator
