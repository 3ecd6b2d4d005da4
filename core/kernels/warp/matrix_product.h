#pragma once

// One warp's product on tensor cores, straight from global memory into a 64 × 64 result.
//
// The order of a sum's terms, and of a result's rows, is ours to choose. So a lane can hold 8 × 8
// neighbouring elements of each operand, which it loads 16 bytes at a time in either orientation.

#include "core/kernels/warp/pack.h"

namespace conclave::warp {

constexpr int square = 64;
constexpr int fragment_depth = 32;

// Lane 4g + t has rows 8g to 8g + 7 of an operand, from column 8t of the depth on, in bf16.
struct Fragment {
  Words rows[pack_size];
};

// Lane 4g + t has rows 8g to 8g + 7 of the result, from column 16t on.
struct Sums {
  Pack rows[pack_size][2];
};

// Row-major. Its address and its stride are multiples of a Pack.
struct Matrix {
  Array data;
  int32_t stride;

  [[nodiscard]] CONCLAVE_PORTABLE Matrix from(int row, int column) const {
    return {data.from(row * stride + column), stride};
  }
  [[nodiscard]] CONCLAVE_PORTABLE Pack load(int row, int column) const {
    return data.load_aligned(row * stride + column);
  }
  CONCLAVE_PORTABLE void store(int row, int column, const Pack& values) const {
    data.store_aligned(row * stride + column, values);
  }
};

// c += a·bᵀ, as 64 calls of mma(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1), which is mma.m16n8k16.
template <class Mma>
CONCLAVE_PORTABLE void multiply_fragments(const Fragment& a, const Fragment& b, Sums& c, Mma mma) {
  CONCLAVE_UNROLL
  for (int k = 0; k < 4; k += 2) {
    CONCLAVE_UNROLL
    for (int m = 0; m < pack_size; m += 2) {
      CONCLAVE_UNROLL
      for (int n = 0; n < pack_size; ++n) {
        mma(c.rows[m][0][n], c.rows[m][1][n], c.rows[m + 1][0][n], c.rows[m + 1][1][n],
            a.rows[m].bits[k], a.rows[m + 1].bits[k], a.rows[m].bits[k + 1],
            a.rows[m + 1].bits[k + 1], b.rows[n].bits[k], b.rows[n].bits[k + 1]);
      }
    }
  }
}

// Whether an operand is used as it is stored, or transposed.
enum class Form : std::uint8_t { plain, transposed };

CONCLAVE_PORTABLE Fragment transposed(const Fragment& stored) {
  Fragment turned;
  CONCLAVE_UNROLL
  for (int row = 0; row < pack_size; ++row) {
    CONCLAVE_UNROLL
    for (int k = 0; k < pack_size; k += 2) {
      turned.rows[row].bits[k / 2] =
          permute_bytes(stored.rows[k].bits[row / 2], stored.rows[k + 1].bits[row / 2],
                        row % 2 == 0 ? 0x5410 : 0x7632);
    }
  }
  return turned;
}

template <bool IsKMajor>
CONCLAVE_PORTABLE Fragment load_fragment(const Matrix& matrix, int first, int part, int lane) {
  const int side = lane / 4 * pack_size;
  const int depth = first + lane % 4 * pack_size;
  const Matrix own = IsKMajor ? matrix.from(side, depth) : matrix.from(depth, side);
  Fragment stored;
  own.data.load_bf16(own.stride, part, stored.rows);
  return IsKMajor ? stored : transposed(stored);
}

// sums += a·b, of two matrices of one type. An fp32 value is the sum of three bf16 parts, and the
// six largest products of those parts have fp32's precision.
template <Form A, Form B, class Lanes>
CONCLAVE_PORTABLE void add_product(Sums& sums, const Matrix& a, const Matrix& b, int depth,
                                   Lanes lanes) {
  const int passes = a.data.is_bf16() ? 1 : 6;
  CONCLAVE_NO_UNROLL
  for (int pass = passes - 1; pass >= 0; --pass) {
    CONCLAVE_NO_UNROLL
    for (int k = 0; k < depth; k += fragment_depth) {
      lanes.multiply(load_fragment<A == Form::plain>(a, k, 0x210100 >> 4 * pass & 3, lanes.index()),
                     load_fragment<B != Form::plain>(b, k, 0x012010 >> 4 * pass & 3, lanes.index()),
                     sums);
    }
  }
}

// Calls body(row, column, values) with each of this lane's Packs.
template <class Lanes, class Body>
CONCLAVE_PORTABLE void for_each_sum(Sums& sums, Lanes lanes, Body body) {
  const int lane = computed_here(lanes.index());
  CONCLAVE_UNROLL
  for (int i = 0; i < 2 * pack_size; ++i)
    body(lane / 4 * pack_size + i / 2, (lane % 4 * 2 + i % 2) * pack_size, sums.rows[i / 2][i % 2]);
}

template <class Lanes>
CONCLAVE_PORTABLE void scale_rows(Sums& sums, const float* factors, Lanes lanes) {
  for_each_sum(sums, lanes, [&](int row, int /*column*/, Pack& own) { own = own * factors[row]; });
}

template <class Lanes>
CONCLAVE_PORTABLE void store_sums(Sums& sums, const Matrix& target, Lanes lanes) {
  for_each_sum(sums, lanes,
               [&](int row, int column, const Pack& values) { target.store(row, column, values); });
}

}  // namespace conclave::warp
