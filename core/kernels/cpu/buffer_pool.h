#pragma once

namespace conclave::cpu {

// From now on, large CPU tensors come from a pool that keeps freed blocks, so that a steady step
// neither calls the system for memory nor takes page faults. Blocks use huge pages where allowed.
void reuse_tensor_buffers();

}  // namespace conclave::cpu
