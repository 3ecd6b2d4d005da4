#pragma once

// How many tokens' logits the heads hold at once, and the memory that this takes.

#include <algorithm>
#include <cstdint>

namespace conclave {

constexpr int64_t cpu_head_chunk = 1024;
constexpr int64_t cpu_head_tile = 256;  // of the vocabulary
// The part of the vocabulary on which a student and its teacher are compared at once.
constexpr int64_t divergence_chunk = 4096;

// A chunk has enough tokens to give each multiprocessor warps to switch between. GPUs with less
// memory have fewer of those too. `device_bytes` is 0 if it is not known.
constexpr int64_t gpu_head_chunk(int64_t device_bytes) {
  return device_bytes > 0 && device_bytes < int64_t{36} << 30 ? 1024 : 4096;
}

// `element` is the size of the compute type.
inline double head_workspace_bytes(double tokens, int64_t width, int64_t vocabulary, double element,
                                   bool on_gpu, int64_t device_bytes) {
  const double chunk =
      std::min<double>(tokens, on_gpu ? gpu_head_chunk(device_bytes) : cpu_head_chunk);
  const double beside_logits = (on_gpu ? 4 * element : 64) * static_cast<double>(width);
  return chunk * (element * static_cast<double>(vocabulary) + beside_logits);
}

}  // namespace conclave
