#pragma once

// What each training step asks of the GPU, by layer and phase. If CONCLAVE_SIMULATED_COUNTS names a
// folder, each rank adds a line of JSON to its file there after each step.

#include <cstdint>

namespace conclave::simulator {

enum class Count : std::uint8_t {
  launches,
  host_waits,
  bytes,          // moved outside products: by ATen, and by our kernels in 16-byte accesses
  slow_accesses,  // elements that an Array moved one at a time
  product_bytes,
  product_flops,    // of cuBLAS and the grouped product
  unaligned_flops,  // those of them whose operands break the rule of 16 bytes
  collectives,
  sent_bytes,
};

void count(Count what, int64_t amount = 1);

}  // namespace conclave::simulator
