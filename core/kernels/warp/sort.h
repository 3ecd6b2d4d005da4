#pragma once

#include "core/kernels/warp/lanes.h"

namespace conclave::warp {

// A stable counting sort of the assignments by expert. Each lane handles one chunk of assignments,
// with its own counter per expert. The steps are SortCount, a cumsum over `counters`, SortPlace.
struct SortArgs {
  static constexpr int64_t chunks_per_warp = 32;

  int64_t size;  // R·k
  int64_t chunk_size;
  int64_t chunks;
  int64_t expert_count;
  const int32_t* experts;
  const int32_t* order;  // each expert's position in the sorted order, or null for its number
  int32_t* counters;     // [E, chunks]

  // Calls body(assignment, counter), from the end of each chunk to its start. The counter is null
  // if the assignment has no expert.
  template <class Lanes, class Body>
  CONCLAVE_PORTABLE void for_each_assignment(int64_t warp, Lanes lanes, Body body) const {
    const int64_t end = smaller(chunks, (warp + 1) * chunks_per_warp);
    for (int64_t chunk = warp * chunks_per_warp + lanes.index(); chunk < end;
         chunk += Lanes::count) {
      for (int64_t i = smaller(size, (chunk + 1) * chunk_size) - 1; i >= chunk * chunk_size; --i) {
        const int32_t key = order && experts[i] >= 0 ? order[experts[i]] : experts[i];
        body(i, key < 0 ? nullptr : counters + key * chunks + chunk);
      }
    }
  }
};

struct SortCount : SortArgs {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t end = smaller(chunks, (warp + 1) * chunks_per_warp);
    for (int64_t chunk = warp * chunks_per_warp + lanes.index(); chunk < end;
         chunk += Lanes::count) {
      for (int64_t e = 0; e < expert_count; ++e) counters[e * chunks + chunk] = 0;
    }
    for_each_assignment(warp, lanes, [](int64_t /*i*/, int32_t* counter) {
      if (counter) ++*counter;
    });
  }
};

// Builds groups that are never empty, because LibTorch's grouped GEMM has been seen to hang on an
// empty group in a weight gradient. Experts with assignments come first, and each other expert gets
// one of the E padding rows after the slots. It runs after the cumsum, with one warp per expert.
struct PackGroups : SortArgs {
  int32_t* packed_ends;
  int32_t* packed_indices;  // each expert's index among the packed groups, or -1 if it has no slot
  int32_t* slot_rows;       // this kernel sets the padding rows to -1

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t expert, Lanes lanes) const {
    const auto end_of = [&](int64_t e) { return e < 0 ? 0 : counters[(e + 1) * chunks - 1]; };
    const auto is_used = [&](int64_t e) { return end_of(e) > end_of(e - 1); };
    int32_t used = 0;
    int32_t used_before = 0;
    for (int64_t e = lanes.index(); e < expert_count; e += Lanes::count) {
      used += is_used(e) ? 1 : 0;
      used_before += is_used(e) && e < expert ? 1 : 0;
    }
    used = lanes.sum(used);
    used_before = lanes.sum(used_before);
    if (lanes.index() != 0) return;
    const int32_t slots = end_of(expert_count - 1);
    const int32_t unused_before = static_cast<int32_t>(expert) - used_before;
    slot_rows[slots + expert] = -1;
    packed_indices[expert] = is_used(expert) ? used_before : -1;
    if (is_used(expert)) {
      packed_ends[used_before] = end_of(expert);
    } else {
      packed_ends[used + unused_before] = slots + unused_before + 1;
    }
  }
};

struct SortPlace : SortArgs {
  int32_t top_k;
  int32_t* slots;  // [R, k]: each assignment's index in the sorted order, or -1
  // The rest may be left out, if only `slots` is wanted.
  int32_t slot_count;
  const float* gates;
  int32_t* slot_rows;  // the input row of each slot
  float* slot_gates;
  int32_t* ends;  // one past each expert's last slot

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_each_assignment(warp, lanes, [&](int64_t i, int32_t* counter) {
      const int32_t slot = counter ? --*counter : -1;
      slots[i] = slot;
      if (slot < 0 || !slot_rows) return;
      slot_rows[slot] = static_cast<int32_t>(i) / top_k;
      slot_gates[slot] = gates[i];
    });
    if (warp > 0 || !ends) return;
    lanes.sync();  // the first chunk's counters have now come down to each expert's first slot
    for (int64_t e = lanes.index(); e < expert_count; e += Lanes::count) {
      ends[e] = e + 1 < expert_count ? counters[(e + 1) * chunks] : slot_count;
    }
  }
};

}  // namespace conclave::warp
