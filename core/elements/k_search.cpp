// The encoders of Q4_K and Q6_K. A block's groups are searched side by side, one in each lane of a
// vector. No sum crosses lanes and no product is fused, so the vectors' width changes no bit.

#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/elements/codecs.h"

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__clang__)
#define CONCLAVE_WIDE_IF_POSSIBLE [[gnu::flatten, gnu::target_clones("avx2", "default")]]
#else
#define CONCLAVE_WIDE_IF_POSSIBLE
#endif

namespace conclave {
namespace {

float between(float value, float least, float most) {
  value = value > least ? value : least;
  return value < most ? value : most;
}

// Ties go to even.
float nearest_between(float value, float least, float most) {
  return between(value, least, most) + 0x1.8p23F - 0x1.8p23F;
}

float ratio_or_zero(float value, float divisor) {
  return std::abs(divisor) > 0x1p-80F ? value / divisor : 0;
}

float ceiling_in_fp16(float value, uint16_t& bits) {
  bits = c10::Half(value).x;
  if (std::abs(from_fp16(bits)) < std::abs(value)) ++bits;
  return from_fp16(bits);
}

// Looks for each group's scale and minimum, with codes from `least` to `most`.
template <class Block, int least, int most>
class GroupSearch {
 public:
  static constexpr int size = Block::group;
  static constexpr int groups = Block::size / size;
  using Lanes = std::array<float, groups>;

  Lanes lowest{}, highest{};  // both include zero
  Lanes scale{}, minimum{};   // the best so far

  explicit GroupSearch(const float* values) {
    for (int g = 0; g < groups; ++g) {
      for (int i = 0; i < size; ++i) x_[i][g] = values[g * size + i];
    }
    for (const Lanes& x : x_) {
#pragma omp simd
      for (int g = 0; g < groups; ++g) {
        lowest[g] = x[g] < lowest[g] ? x[g] : lowest[g];
        highest[g] = x[g] > highest[g] ? x[g] : highest[g];
        sum_x_[g] += x[g];
      }
    }
    forget();
  }

  void forget() { error_.fill(std::numeric_limits<float>::max()); }

  // Takes the codes that this grid gives, and tries the grid that suits those codes best.
  void try_near(const Lanes& scales, const Lanes& minima) {
    const Sums sums = sums_on(scales, minima);
    Lanes s, m;
#pragma omp simd
    for (int g = 0; g < groups; ++g) {
      const float slope = ratio_or_zero(size * sums.qx[g] - sums.q[g] * sum_x_[g],
                                        size * sums.qq[g] - sums.q[g] * sums.q[g]);
      const float offset = (slope * sums.q[g] - sum_x_[g]) / size;
      const bool has_minimum = least == 0 && offset > 0;
      s[g] = has_minimum ? slope : ratio_or_zero(sums.qx[g], sums.qq[g]);
      m[g] = has_minimum ? offset : 0;
    }
    keep_better(sums, s, m);
  }

  void try_exactly(const Lanes& scales, const Lanes& minima) {
    keep_better(sums_on(scales, minima), scales, minima);
  }

  // On the best grids, less `least`, in the order of the values.
  [[nodiscard]] std::array<uint8_t, Block::size> codes() const {
    std::array<uint8_t, Block::size> codes;
    for (int g = 0; g < groups; ++g) {
      const float inverse = ratio_or_zero(1, scale[g]);
      for (int i = 0; i < size; ++i) {
        const float code = nearest_between((x_[i][g] + minimum[g]) * inverse, least, most);
        codes[g * size + i] = static_cast<int>(code) - least;
      }
    }
    return codes;
  }

 private:
  struct Sums {
    Lanes q{}, qq{}, qx{};  // of codes q and values x
  };

  [[nodiscard]] Sums sums_on(const Lanes& scales, const Lanes& minima) const {
    Sums sums;
#pragma omp simd
    for (int g = 0; g < groups; ++g) {
      const float inverse = ratio_or_zero(1, scales[g]);
      float sum_q = 0;
      float sum_qq = 0;
      float sum_qx = 0;
#pragma GCC unroll 32
      for (int i = 0; i < size; ++i) {
        const float q = nearest_between((x_[i][g] + minima[g]) * inverse, least, most);
        sum_q += q;
        sum_qq += q * q;
        sum_qx += q * x_[i][g];
      }
      sums.q[g] = sum_q;
      sums.qq[g] = sum_qq;
      sums.qx[g] = sum_qx;
    }
    return sums;
  }

  // The error leaves out the sum of x², which every grid shares.
  void keep_better(const Sums& sums, const Lanes& s, const Lanes& m) {
#pragma omp simd
    for (int g = 0; g < groups; ++g) {
      const float error = s[g] * (s[g] * sums.qq[g] - 2 * (sums.qx[g] + m[g] * sums.q[g])) +
                          m[g] * (size * m[g] + 2 * sum_x_[g]);
      const bool is_better = error < error_[g];
      error_[g] = is_better ? error : error_[g];
      scale[g] = is_better ? s[g] : scale[g];
      minimum[g] = is_better ? m[g] : minimum[g];
    }
  }

  std::array<Lanes, size> x_;
  Lanes sum_x_{}, error_;
};

// The multiples of `unit` just below the values, or with `up` 1 just above them.
template <class Lanes>
Lanes multiples_near(Lanes values, float unit, float up, float least, float most) {
  for (float& value : values)
    value = unit * nearest_between(ratio_or_zero(value, unit) + up - 0.5F, least, most);
  return values;
}

CONCLAVE_WIDE_IF_POSSIBLE void search_q4_k(const float* values, Q4KBlock& block) {
  GroupSearch<Q4KBlock, 0, 15> search(values);
  // Each grid leaves this many steps of the group's range below its first code, and above its last.
  constexpr std::array<std::array<float, 2>, 7> margins{
      {{0, 0}, {0.4F, 0}, {0, 0.4F}, {0.4F, 0.4F}, {-0.3F, 0.2F}, {0.2F, -0.3F}, {-0.3F, -0.3F}}};
  for (const auto& [below, above] : margins) {
    auto scales = search.scale;
    auto minima = search.minimum;
    for (int g = 0; g < 8; ++g) {
      scales[g] = (search.highest[g] - search.lowest[g]) / (15 + below + above);
      minima[g] = -search.lowest[g] - below * scales[g];
    }
    search.try_near(scales, minima);
  }
  search.try_near(search.scale, search.minimum);

  const auto scales = search.scale;
  const auto minima = search.minimum;
  const float d = ceiling_in_fp16(std::ranges::max(scales) / 63, block.d);
  const float dmin = ceiling_in_fp16(std::ranges::max(minima) / 63, block.dmin);
  search.forget();
  for (const float scale_up : {0.0F, 1.0F}) {
    for (const float minimum_up : {0.0F, 1.0F}) {
      search.try_exactly(multiples_near(scales, d, scale_up, 0, 63),
                         multiples_near(minima, dmin, minimum_up, 0, 63));
    }
  }

  for (int g = 0; g < 8; ++g) {
    const auto s = static_cast<int>(nearest_between(ratio_or_zero(search.scale[g], d), 0, 63));
    const auto m = static_cast<int>(nearest_between(ratio_or_zero(search.minimum[g], dmin), 0, 63));
    if (g < 4) {
      block.scales[g] = s;
      block.scales[g + 4] = m;
    } else {
      block.scales[g + 4] = (s & 15) | (m & 15) << 4;
      block.scales[g - 4] |= s >> 4 << 6;
      block.scales[g] |= m >> 4 << 6;
    }
  }
  const auto codes = search.codes();
  for (int first = 0; first < 256; first += 64) {
    for (int i = 0; i < 32; ++i)
      block.codes[first / 2 + i] = codes[first + i] | codes[first + i + 32] << 4;
  }
}

CONCLAVE_WIDE_IF_POSSIBLE void search_q6_k(const float* values, Q6KBlock& block) {
  GroupSearch<Q6KBlock, -32, 31> search(values);
  const auto no_minima = search.minimum;
  // The value of the largest magnitude goes near the code of the largest magnitude.
  for (const float code : {-32.4F, -32.0F, -31.6F, -31.2F, -30.8F, -30.0F, 31.0F}) {
    auto scales = search.scale;
    for (int g = 0; g < 16; ++g)
      scales[g] =
          (search.highest[g] > -search.lowest[g] ? search.highest[g] : search.lowest[g]) / code;
    search.try_near(scales, no_minima);
  }

  const auto scales = search.scale;
  const float extreme = std::ranges::max(scales, {}, [](float scale) { return std::abs(scale); });
  const float d = ceiling_in_fp16(extreme / -128, block.d);
  search.forget();
  for (const float up : {0.0F, 1.0F})
    search.try_exactly(multiples_near(scales, d, up, -128, 127), no_minima);

  for (int g = 0; g < 16; ++g)
    block.scales[g] =
        static_cast<int8_t>(nearest_between(ratio_or_zero(search.scale[g], d), -128, 127));
  const auto codes = search.codes();
  for (int first = 0; first < 256; first += 128) {
    const uint8_t* half = &codes[first];
    for (int i = 0; i < 64; ++i)
      block.low[first / 2 + i] = (half[i] & 15) | (half[i + 64] & 15) << 4;
    for (int i = 0; i < 32; ++i) {
      block.high[first / 4 + i] =
          half[i] >> 4 | half[i + 32] >> 4 << 2 | half[i + 64] >> 4 << 4 | half[i + 96] >> 4 << 6;
    }
  }
}

}  // namespace

void fit_block(const float* values, Q4KBlock& block) { search_q4_k(values, block); }
void fit_block(const float* values, Q6KBlock& block) { search_q6_k(values, block); }

}  // namespace conclave
