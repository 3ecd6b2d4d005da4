#pragma once

// The kernels around the experts' grouped GEMMs: the sort, the activation, and the accumulation of
// weight gradients.

#include "core/kernels/warp/pack.h"
#include "core/options.h"

namespace conclave::warp {

// A stable counting sort of the assignments by expert. Each lane handles one chunk of assignments,
// with its own counter per expert. The steps are SortCount, a cumsum over `counters`, SortPlace.
struct SortArgs {
  static constexpr int64_t chunks_per_warp = 32;

  int64_t size;  // R·k
  int64_t chunk_size;
  int64_t chunks;
  const int32_t* experts;
  int32_t* counters;  // [E, chunks]

  // Calls body(assignment, counter), from the end of each chunk to its start. The counter is null
  // if the assignment has no expert.
  template <class Lanes, class Body>
  CONCLAVE_PORTABLE void for_each_assignment(int64_t warp, Lanes lanes, Body body) const {
    const int64_t end = smaller(chunks, (warp + 1) * chunks_per_warp);
    for (int64_t chunk = warp * chunks_per_warp + lanes.index(); chunk < end;
         chunk += Lanes::count) {
      for (int64_t i = smaller(size, (chunk + 1) * chunk_size) - 1; i >= chunk * chunk_size; --i) {
        body(i, experts[i] < 0 ? nullptr : counters + experts[i] * chunks + chunk);
      }
    }
  }
};

struct SortCount : SortArgs {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_each_assignment(warp, lanes, [](int64_t /*i*/, int32_t* counter) {
      if (counter) ++*counter;
    });
  }
};

// Builds groups that are never empty, because LibTorch's grouped GEMM has been seen to hang on an
// empty group in a weight gradient. Experts with assignments come first, and each other expert gets
// one of the E padding rows after the slots. It runs after the cumsum, with one warp per expert.
struct PackGroups : SortArgs {
  int64_t expert_count;
  int32_t* ends;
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
    ends[expert] = end_of(expert);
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
  const float* gates;
  int32_t* slots;      // [R, k]: each assignment's index in the sorted order, or -1
  int32_t* slot_rows;  // the input row of each slot
  float* slot_gates;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_each_assignment(warp, lanes, [&](int64_t i, int32_t* counter) {
      const int32_t slot = counter ? --*counter : -1;
      slots[i] = slot;
      if (slot < 0) return;
      slot_rows[slot] = static_cast<int32_t>(i) / top_k;
      slot_gates[slot] = gates[i];
    });
  }
};

// An activation's value and derivative.
struct ActivationValue {
  float value;
  float slope;
};

// Evaluates the activation. For swiglu this is SiLU, which the caller multiplies by the second half
// of `hidden`.
CONCLAVE_PORTABLE ActivationValue curve(Activation activation, float x) {
  if (activation == Activation::relu) return {x < 0 ? 0 : x, x > 0 ? 1.0F : 0.0F};
  if (activation == Activation::swiglu) {
    const float sigmoid = 1 / (1 + expf(-x));
    return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
  }
  const float below = 0.5F * (1 + erff(0.70710678F * x));
  return {x * below, below + x * 0.39894228F * expf(-0.5F * x * x)};
}

// Each warp handles one slot, which is one row of the sorted assignments.
struct ActivationArgs {
  Activation activation;
  int64_t width;  // F
  const float* gates;
  Array hidden;  // [slots, F], or [slots, 2F] for swiglu
  Array work;    // [slots, F]

  [[nodiscard]] CONCLAVE_PORTABLE bool is_gated() const { return activation == Activation::swiglu; }
};

// work = gate · activation(hidden).
struct Activate : ActivationArgs {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t slot, Lanes lanes) const {
    const int64_t start = slot * width * (is_gated() ? 2 : 1);
    const float gate = gates[slot];
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      const Pack x = hidden.load(start + at, count);
      Pack y = make_pack([&](int i) { return curve(activation, x[i]).value * gate; });
      if (is_gated()) y = y * hidden.load(start + width + at, count);
      work.store(slot * width + at, count, y);
    });
  }
};

// On entry `work` holds the gradient of Activate's output, and on return that output, recomputed.
// `hidden` is overwritten with its gradient.
struct ActivateBackward : ActivationArgs {
  float* d_gates;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t slot, Lanes lanes) const {
    const int64_t start = slot * width * (is_gated() ? 2 : 1);
    const float gate = gates[slot];
    float d_gate = 0;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      const Pack upstream = work.load(slot * width + at, count);
      Pack value = hidden.load(start + at, count);
      Pack slope;
      for (int i = 0; i < pack_size; ++i) {
        const ActivationValue point = curve(activation, value[i]);
        value[i] = point.value;
        slope[i] = point.slope;
      }
      if (is_gated()) {
        const Pack other = hidden.load(start + width + at, count);
        hidden.store(start + width + at, count, upstream * gate * value);
        value = value * other;
        slope = slope * other;
      }
      hidden.store(start + at, count, upstream * gate * slope);
      work.store(slot * width + at, count, value * gate);
      d_gate += sum_of(upstream * value);
    });
    d_gate = lanes.sum(d_gate);
    if (lanes.index() == 0) d_gates[slot] = d_gate;
  }
};

// grad[e] += addend[places[e]], unless places[e] is -1. There is one warp per expert and span.
struct AddGroups {
  static constexpr int64_t span = 4 * column_span;

  int64_t size;  // elements in one expert's matrix
  const int32_t* packed_indices;
  Array addend;
  Array grad;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t spans = ceil_div(size, span);
    const int64_t expert = warp / spans;
    const int64_t place = packed_indices[expert];
    if (place < 0) return;
    for_each_pack_in_span(warp % spans, span, size, lanes, [&](int64_t at, int64_t count) {
      const int64_t offset = expert * size + at;
      grad.store(offset, count, grad.load(offset, count) + addend.load(place * size + at, count));
    });
  }
};

}  // namespace conclave::warp
