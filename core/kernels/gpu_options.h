#pragma once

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

  [[nodiscard]] bool fuses(Fusable operation) const {
    return uses_cutlass[static_cast<size_t>(operation)];
  }
};

// Whether the fused products can take a bf16 matrix with rows of this width.
constexpr bool suits_cutlass(int64_t width) { return width % 8 == 0; }

}  // namespace conclave
