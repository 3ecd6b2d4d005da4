#pragma once

#include "core/kernels/kernels.h"

// In reproducible mode a micro-batch's tokens are cut into blocks of one size, and ranks that share
// it take whole blocks. Whatever adds over tokens is given one block at a time, and the blocks'
// terms are added exactly. So no bit depends on which blocks a rank has.

namespace conclave {

// Calls task(first, count) for each block of `rows`. A `block` of 0 takes them all.
void for_each_block(int64_t rows, int64_t block,
                    const std::function<void(int64_t first, int64_t count)>& task);

// These kernels, with linear layers and experts that keep to blocks of this size. The other
// kernels' callers do that themselves, since only they know how many rows a token has.
Kernels in_token_blocks(Kernels kernels, int64_t block);

}  // namespace conclave
