#pragma once

// Dropout, residual addition and RMSNorm, fused. Each warp handles one row.

#include "core/kernels/warp/pack.h"
#include "core/util/random.h"

namespace conclave::warp {

CONCLAVE_PORTABLE float inverse_rms(float squares, int64_t width, float eps) {
  return 1 / sqrtf(squares / static_cast<float>(width) + eps);
}

struct NormArgs {
  int64_t width;
  float eps;
  Dropout dropout;
  Array gamma;
  Array sum;  // residual + dropout(branch)

  [[nodiscard]] CONCLAVE_PORTABLE Pack drop(int64_t row, int64_t column, const Pack& given) const {
    const Pack pack = given * dropout.gain;
    if (dropout.probability == 0) return pack;
    const uint64_t key = dropout.random.key();
    const uint64_t counter = dropout.random.counter(row, width, column);
    return make_pack(
        [&](int i) { return pack[i] * dropout_factor(key, counter + i, dropout.probability); });
  }
};

struct NormForward : NormArgs {
  Array residual;  // may be absent
  Array branch;
  Array output;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t row, Lanes lanes) const {
    const int64_t start = row * width;
    float squares = 0;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      Pack x = drop(row, at, branch.load(start + at, count));
      if (residual.exists()) x = x + residual.load(start + at, count);
      sum.store(start + at, count, x);
      squares += sum_of(x * x);
    });
    const float inverse = inverse_rms(lanes.sum(squares), width, eps);
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      output.store(start + at, count,
                   sum.load(start + at, count) * inverse * gamma.load(at, count));
    });
  }
};

struct NormBackward : NormArgs {
  Array d_output;
  Array d_sum;  // the gradient of `sum`; this kernel adds to it
  Array d_branch;
  float* rstd;  // [N]: each row's 1 / RMS, written for GammaGradient

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t row, Lanes lanes) const {
    const int64_t start = row * width;
    const auto d_unit = [&](int64_t at, int64_t count) {
      return d_output.load(start + at, count) * gamma.load(at, count);
    };
    float squares = 0;
    float overlap = 0;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      const Pack x = sum.load(start + at, count);
      squares += sum_of(x * x);
      overlap += sum_of(x * d_unit(at, count));
    });
    const float inverse = inverse_rms(lanes.sum(squares), width, eps);
    const float along_x = lanes.sum(overlap) * inverse * inverse / static_cast<float>(width);
    if (lanes.index() == 0) rstd[row] = inverse;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      const Pack total = d_sum.load(start + at, count) +
                         (d_unit(at, count) - sum.load(start + at, count) * along_x) * inverse;
      d_sum.store(start + at, count, total);
      d_branch.store(start + at, count, drop(row, at, total));
    });
  }
};

// Partial sums of RMSNorm's weight gradient: Σ d_y·x·inverse per column, over a block of rows. A
// row is one or more separately normalised segments. There is one warp per block and column span.
struct GammaGradient {
  static constexpr int64_t block_rows = 16;

  int64_t rows;
  int64_t width;
  int64_t segment;
  Array x;
  int64_t x_stride;
  Array d_y;           // [rows, width]
  const float* rstd;   // [rows, width / segment]
  Array partial_sums;  // [blocks, width]

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t spans = ceil_div(width, column_span);
    const int64_t block = warp / spans;
    const int64_t segments = width / segment;
    const int64_t end = smaller(rows, (block + 1) * block_rows);
    for_each_pack_in_span(warp % spans, column_span, width, lanes, [&](int64_t at, int64_t count) {
      int segment_of[pack_size];
      for (int i = 0; i < pack_size; ++i) {
        segment_of[i] = static_cast<int>(smaller(at + i, width - 1)) / static_cast<int>(segment);
      }
      Pack sum{};
      for (int64_t row = block * block_rows; row < end; ++row) {
        const Pack inverse = make_pack([&](int i) { return rstd[row * segments + segment_of[i]]; });
        sum =
            sum + d_y.load(row * width + at, count) * x.load(row * x_stride + at, count) * inverse;
      }
      partial_sums.store(block * width + at, count, sum);
    });
  }
};

}  // namespace conclave::warp
