#pragma once

// Adding to either kind of gradient buffer, fp32 or an exact sum, in one pass.

#include "core/kernels/support/exact_sum.h"
#include "core/kernels/warp/pack.h"

namespace conclave::warp {

CONCLAVE_PORTABLE float added(float sum, float term) { return sum + term; }

CONCLAVE_PORTABLE double added(double sum, float term) {
  const double total = sum + rounded_to(exact_unit, term);
  return fabs(total) < exact_limit ? total : NAN;
}

// Two elements of a gradient buffer, which one access moves.
template <class Sum>
struct alignas(2 * sizeof(Sum)) TwoSums {
  Sum first;
  Sum second;
};

// A gradient buffer. As for Array, `count` is the number of elements left from `offset`.
struct Gradient {
  void* data;
  bool is_exact;

  [[nodiscard]] CONCLAVE_PORTABLE void* address(int64_t offset) const {
    return static_cast<char*>(data) + (offset << (is_exact ? 3 : 2));
  }

  // An exact sum is rounded to fp32.
  [[nodiscard]] CONCLAVE_PORTABLE Pack load(int64_t offset, int64_t count) const {
    if (!is_exact) return Array(data, false).load(offset, count);
    double sums[pack_size];
    move_sums</*Stores=*/false>(offset, count, sums);
    return make_pack([&](int i) { return static_cast<float>(sums[i]); });
  }

  CONCLAVE_PORTABLE void add(int64_t offset, int64_t count, const Pack& terms) const {
    if (!is_exact) return Array(data, false).store(offset, count, load(offset, count) + terms);
    double sums[pack_size];
    move_sums</*Stores=*/false>(offset, count, sums);
    for (int i = 0; i < pack_size; ++i) sums[i] = added(sums[i], terms[i]);
    move_sums</*Stores=*/true>(offset, count, sums);
  }

  CONCLAVE_PORTABLE void clear(int64_t offset, int64_t count) const {
    if (!is_exact) return Array(data, false).store(offset, count, Pack{});
    double zeros[pack_size]{};
    move_sums</*Stores=*/true>(offset, count, zeros);
  }

 private:
  template <bool Stores>
  CONCLAVE_PORTABLE void move_sums(int64_t offset, int64_t count, double (&sums)[pack_size]) const {
    auto* start = static_cast<double*>(data) + offset;
    const bool is_whole = count >= pack_size && reinterpret_cast<uintptr_t>(start) % 16 == 0;
    CONCLAVE_UNROLL
    for (int i = 0; i < pack_size; i += 2) {
      if (is_whole) {
        auto& pair = counted_access<TwoSums<double>>(start + i);
        if (Stores) {
          pair = {sums[i], sums[i + 1]};
        } else {
          const TwoSums<double> loaded = pair;
          sums[i] = loaded.first;
          sums[i + 1] = loaded.second;
        }
        continue;
      }
      for (int j = i; j < i + 2; ++j) {
        if (!Stores) sums[j] = j < count ? counted_access<double>(start + j) : 0;
        if (Stores && j < count) counted_access<double>(start + j) = sums[j];
      }
    }
  }
};

// grad += terms. Each warp handles one span.
struct AddToGradient {
  static constexpr int64_t span = 4 * column_span;

  int64_t size;
  Array terms;
  Gradient grad;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      grad.add(at, count, terms.load(at, count));
    });
  }
};

}  // namespace conclave::warp
