#pragma once

#include "core/util/portable.h"

// Divides each expert's tokens among the places that hold it, so that the destinations' loads are
// as even as they can be. A "holding" is one expert at one destination. Holdings are listed by
// expert.

namespace conclave::warp {

// One lane does it all, since each expert's division depends on those before it.
struct DivideLoads {
  int64_t experts;
  int64_t destinations;
  const int32_t* firsts;          // [E + 1]: each expert's first holding, and then their number
  const int32_t* destination_of;  // by holding
  const int64_t* counts;          // [E]
  int64_t* loads;                 // [destinations]
  int64_t* ends;                  // by holding: the running total of their shares
  int64_t sweeps = 8;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t /*warp*/, Lanes lanes) const {
    if (lanes.index() != 0) return;
    for (int64_t i = 0; i < destinations; ++i) loads[i] = 0;
    // Until the last loop, `ends` has the shares themselves.
    for (int64_t e = 0; e < experts; ++e) {
      for (int32_t h = firsts[e]; h < firsts[e + 1]; ++h) ends[h] = 0;
      loads[destination_of[firsts[e]]] += ends[firsts[e]] = counts[e];
    }
    for (int64_t sweep = 0; sweep < sweeps; ++sweep) {
      for (int64_t e = 0; e < experts; ++e) {
        if (firsts[e + 1] - firsts[e] > 1) pour(counts[e], firsts[e], firsts[e + 1]);
      }
    }
    for (int32_t h = 1; h < firsts[experts]; ++h) ends[h] += ends[h - 1];
  }

  // Takes one expert's shares back, and fills its destinations up to a common level.
  CONCLAVE_PORTABLE void pour(int64_t count, int32_t first, int32_t end) const {
    for (int32_t h = first; h < end; ++h) loads[destination_of[h]] -= ends[h];
    int64_t level = INT64_MAX;
    int64_t left = 0;
    for (int64_t before = 0; level != before;) {
      int64_t sum = count;
      int64_t under = 0;
      for (int32_t h = first; h < end; ++h) {
        if (loads[destination_of[h]] > level) continue;
        sum += loads[destination_of[h]];
        ++under;
      }
      before = level;
      level = sum / under;  // NOLINT(clang-analyzer-core.DivideZero): the lightest is always under
      left = sum % under;
    }
    for (int32_t h = first; h < end; ++h) {
      int64_t& load = loads[destination_of[h]];
      ends[h] = load > level ? 0 : level - load + (left-- > 0 ? 1 : 0);
      load += ends[h];
    }
  }
};

// Turns each choice's place in the order by expert into its holding. A warp takes `span` of them.
struct ChooseHoldings {
  static constexpr int64_t span = 256;

  int64_t size;
  const int32_t* firsts;
  const int64_t* ends;
  const int32_t* experts;
  int32_t* slots;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t end = smaller(size, (warp + 1) * span);
    for (int64_t i = warp * span + lanes.index(); i < end; i += Lanes::count) {
      if (experts[i] < 0) continue;
      int32_t holding = firsts[experts[i]];
      while (slots[i] >= ends[holding]) ++holding;
      slots[i] = holding;
    }
  }
};

}  // namespace conclave::warp
