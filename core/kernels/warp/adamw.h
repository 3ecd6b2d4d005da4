#pragma once

// The optimizer's kernels. Each warp handles one span of a flat shard.

#include "core/kernels/ops/adamw_spec.h"
#include "core/kernels/warp/gradient.h"

namespace conclave::warp {

struct SquaredNorm {
  static constexpr int64_t span = 16 * column_span;

  int64_t size;
  Array values;
  double* partial_sums;  // one per warp

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    float sum = 0;
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      const Pack x = values.load(at, count);
      sum += sum_of(x * x);
    });
    sum = lanes.sum(sum);
    if (lanes.index() == 0) partial_sums[warp] = sum;
  }
};

// The squared norm of an exact gradient's fp32 values, as one exact sum for each of `square_units`.
struct ExactSquaredNorm {
  static constexpr int64_t span = SquaredNorm::span;
  static constexpr int levels = square_units.size();

  int64_t size;
  Gradient values;
  double* partial_sums;  // [warps, levels]

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    double sums[levels]{};
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      const Pack pack = values.load(at, count);
      for (const double x : pack.values) {
        double rest = x * x;
        for (int level = 0; level < levels; ++level) {
          const double piece = rounded_to(square_unit(level), rest);
          sums[level] += piece;
          rest -= piece;
        }
      }
    });
    for (int level = 0; level < levels; ++level) {
      const double sum = lanes.sum(sums[level]);
      if (lanes.index() == 0) partial_sums[warp * levels + level] = sum;
    }
  }
};

// The low bits of master weights, a Pack's worth at a time. `count` is as for Array.
struct LowBits {
  struct __attribute__((aligned(16), may_alias)) Halves {
    uint16_t bits[pack_size];
  };

  uint16_t* data;

  [[nodiscard]] CONCLAVE_PORTABLE Halves load(int64_t offset, int64_t count) const {
    if (is_whole(offset, count)) return counted_access<Halves>(data + offset);
    Halves halves{};
    CONCLAVE_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      if (i < count) halves.bits[i] = counted_access<uint16_t>(data + offset + i);
    }
    return halves;
  }

  CONCLAVE_PORTABLE void store(int64_t offset, int64_t count, const Halves& halves) const {
    if (is_whole(offset, count)) {
      counted_access<Halves>(data + offset) = halves;
      return;
    }
    CONCLAVE_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      if (i < count) counted_access<uint16_t>(data + offset + i) = halves.bits[i];
    }
  }

  [[nodiscard]] CONCLAVE_PORTABLE bool is_whole(int64_t offset, int64_t count) const {
    return count >= pack_size && reinterpret_cast<uintptr_t>(data + offset) % 16 == 0;
  }
};

// Clips the gradient, applies AdamW and zeroes the gradient, in one pass. See AdamWShard.
struct AdamWUpdate {
  static constexpr int64_t span = 4 * column_span;

  int64_t size;
  AdamWSpec spec;
  const AdamWStep* step;
  const float* norm;
  Gradient grad;
  Array value;
  LowBits low_bits;  // its data may be null
  Array first_moment;
  Array second_moment;
  bool has_bf16_moments;
  RoundingSite site;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const AdamWStep now = *step;
    const bool usable = is_usable(*norm);
    const float clip = clip_factor(*norm, spec.clip_norm);
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      if (usable) update(now, grad.load(at, count) * clip, at, count);
      grad.clear(at, count);
    });
  }

  CONCLAVE_PORTABLE void update(const AdamWStep& now, const Pack& g, int64_t at,
                                int64_t count) const {
    const auto bits = [](float x) { return same_bits<uint32_t>(x); };
    const Pack marked = second_moment.load(at, count);
    Pack weight = value.load(at, count);
    LowBits::Halves low{};
    if (low_bits.data) {
      low = low_bits.load(at, count);
      weight = make_pack([&](int i) {
        return same_bits<float>(
            join_weight<uint32_t>(bits(weight[i]), low.bits[i], bits(marked[i])));
      });
    }
    Pack mean = first_moment.load(at, count) * spec.beta1 + g * spec.one_minus_beta1;
    Pack square = make_pack([&](int i) { return fabsf(marked[i]); }) * spec.beta2 +
                  g * g * spec.one_minus_beta2;
    const Pack direction = make_pack(
        [&](int i) { return mean[i] / (sqrtf(square[i]) * now.second_correction + spec.eps); });
    weight =
        weight * (1 - now.lr * spec.weight_decay) - direction * (now.lr * now.first_correction);

    CONCLAVE_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      if (has_bf16_moments) {
        const uint32_t noise = rounding_noise(site.key + now.rounding_key,
                                              site.first_index + static_cast<uint32_t>(at + i));
        mean[i] = same_bits<float>(round_stochastically(bits(mean[i]), noise));
        square[i] = same_bits<float>(round_stochastically(bits(square[i]), noise >> 16));
      }
      if (!low_bits.data) continue;
      const SplitWeight<uint32_t> split = split_weight(bits(weight[i]));
      weight[i] = same_bits<float>(split.rounded);
      low.bits[i] = static_cast<uint16_t>(split.low);
      square[i] = same_bits<float>((bits(square[i]) & ~sign_bit) | split.mark);
    }
    first_moment.store(at, count, mean);
    second_moment.store(at, count, square);
    value.store(at, count, weight);
    if (low_bits.data) low_bits.store(at, count, low);
  }
};

}  // namespace conclave::warp
