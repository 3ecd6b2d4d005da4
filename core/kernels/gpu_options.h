#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace conclave {

// The operations that a GPU has two routes for: our fused products on CUTLASS, or library GEMMs
// with separate kernels between them.
enum class Fusable : std::uint8_t { experts, head };
inline constexpr std::array fusable_names{"experts", "head"};

// How a GPU's tuned kernels are put together. A CPU ignores it.
struct GpuOptions {
  // By Fusable. Shapes that the fused products cannot take go the library's way all the same.
  std::array<bool, fusable_names.size()> uses_cutlass{};
  int reserved_sms = 0;  // multiprocessors that grouped products leave free for NCCL
  // What sizes the buffers that change the order of sums. It is 0, for unknown, in reproducible
  // mode.
  int64_t device_bytes = 0;

  [[nodiscard]] bool fuses(Fusable operation) const {
    return uses_cutlass[static_cast<size_t>(operation)];
  }
};

// Whether the fused products can take a bf16 matrix with rows of this width.
constexpr bool suits_cutlass(int64_t width) { return width % 8 == 0; }

// The library's products decode at most this many elements of a quantised weight at a time.
constexpr int64_t decoded_piece = int64_t{1} << 24;

// The size that flash attention gives all heads, and whether it can take that in bf16.
constexpr int64_t flash_head_size(int64_t head_dim, int64_t value_dim) {
  return (std::max(head_dim, value_dim) + 7) / 8 * 8;
}
constexpr bool suits_flash(int64_t head_dim, int64_t value_dim) {
  return flash_head_size(head_dim, value_dim) <= 256;
}

}  // namespace conclave
