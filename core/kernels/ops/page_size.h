#pragma once

#include <cstdint>

namespace conclave {

// The positions in a page of a key-value cache. A CPU's attention takes keys in the same blocks in
// training, so that both give the same bits. It is even, and a multiple of the GEMM's tile_rows.
constexpr int64_t page_tokens = 96;

}  // namespace conclave
