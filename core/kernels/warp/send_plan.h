#pragma once

// The plan of a dispatch, as RowsKernel::plan_send describes it, in two kernels. Each warp handles
// one chunk of tokens, a token per lane at a time, and goes through the P destinations in turn.

#include "core/kernels/warp/lanes.h"

namespace conclave::warp {

struct SendArgs {
  static constexpr int64_t most_chunks = 256;  // each warp of SendPlace reads all their counts

  int64_t tokens;
  int64_t top_k;
  int64_t destinations;
  int64_t chunk_size;
  int64_t chunks;
  const int32_t* experts;
  const int32_t* destination_of;  // by expert
  int32_t* chunk_counts;          // [P, chunks, 2]: rows and assignments

  [[nodiscard]] CONCLAVE_PORTABLE bool goes_to(int64_t choice, int64_t destination) const {
    return experts[choice] >= 0 && destination_of[experts[choice]] == destination;
  }

  // How many of the token's experts the destination has. A token past the last has none.
  [[nodiscard]] CONCLAVE_PORTABLE int32_t assignments(int64_t token, int64_t destination) const {
    int32_t found = 0;
    for (int64_t j = 0; token < tokens && j < top_k; ++j) {
      found += goes_to(token * top_k + j, destination) ? 1 : 0;
    }
    return found;
  }
};

struct SendCount : SendArgs {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t chunk, Lanes lanes) const {
    for (int64_t destination = 0; destination < destinations; ++destination) {
      int32_t rows = 0;
      int32_t choices = 0;
      for (int64_t i = lanes.index(); i < chunk_size; i += Lanes::count) {
        const int32_t found = assignments(chunk * chunk_size + i, destination);
        rows += found > 0 ? 1 : 0;
        choices += found;
      }
      rows = lanes.sum(rows);
      choices = lanes.sum(choices);
      if (lanes.index() != 0) continue;
      chunk_counts[(destination * chunks + chunk) * 2] = rows;
      chunk_counts[(destination * chunks + chunk) * 2 + 1] = choices;
    }
  }
};

struct SendPlace : SendArgs {
  const float* gates;
  const int32_t* number_of;  // by expert: its number at its destination
  int32_t* counts;           // [P, 2]
  // The members of SendPlan. If they are null, only `counts` is written.
  int32_t* slots;
  int32_t* row_tokens;
  int32_t* row_experts;
  float* row_gates;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t chunk, Lanes lanes) const {
    int32_t first_row = 0;
    for (int64_t destination = 0; destination < destinations; ++destination) {
      int32_t rows = 0;
      int32_t rows_before = 0;
      int32_t choices = 0;
      for (int64_t other = lanes.index(); other < chunks; other += Lanes::count) {
        const int32_t* own = chunk_counts + (destination * chunks + other) * 2;
        rows += own[0];
        rows_before += other < chunk ? own[0] : 0;
        choices += own[1];
      }
      rows = lanes.sum(rows);
      if (chunk == 0) choices = lanes.sum(choices);
      if (chunk == 0 && lanes.index() == 0) {
        counts[2 * destination] = rows;
        counts[2 * destination + 1] = choices;
      }
      if (slots) place(chunk, destination, first_row + lanes.sum(rows_before), lanes);
      first_row += rows;
    }
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void place(int64_t chunk, int64_t destination, int32_t next_row,
                               Lanes lanes) const {
    const uint32_t own_bit = uint32_t{1} << lanes.index();
    for (int64_t i = lanes.index(); i < chunk_size; i += Lanes::count) {
      const int64_t token = chunk * chunk_size + i;
      const bool goes = assignments(token, destination) > 0;
      const uint32_t going = lanes.sum(goes ? own_bit : 0);  // a bit for each lane that sends
      const int64_t row = next_row + count_bits(going & (own_bit - 1));
      next_row += count_bits(going);
      if (token < tokens) slots[token * destinations + destination] = goes ? row : -1;
      if (!goes) continue;
      row_tokens[row] = static_cast<int32_t>(token);
      for (int64_t j = 0; j < top_k; ++j) {
        const int64_t choice = token * top_k + j;
        row_experts[row * top_k + j] =
            goes_to(choice, destination) ? number_of[experts[choice]] : -1;
        row_gates[row * top_k + j] = gates[choice];
      }
    }
  }

  CONCLAVE_PORTABLE static int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __popc(bits);
#else
    return __builtin_popcount(bits);
#endif
  }
};

}  // namespace conclave::warp
