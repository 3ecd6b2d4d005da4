#pragma once

// The widest float vector of the instruction set that this source is being compiled for.
// Everything in this folder has internal linkage: routines.cpp is built once per instruction set.

#include <cstdint>
#include <cstring>

#include "core/kernels/cpu/matrix.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(CONCLAVE_NEON)
#include <arm_neon.h>
#endif

namespace conclave::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int lanes = 16;
#elif defined(__AVX2__)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif

#if defined(__AVX512F__) || defined(CONCLAVE_NEON)
constexpr int registers = 32;
#else
constexpr int registers = 16;
#endif

using Vec = float __attribute__((vector_size(4 * lanes)));
using Bits = uint32_t __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Halves = uint16_t __attribute__((vector_size(2 * lanes)));

CONCLAVE_PORTABLE Bits bits_of(Vec value) { return __builtin_bit_cast(Bits, value); }
CONCLAVE_PORTABLE Vec floats_of(Bits bits) { return __builtin_bit_cast(Vec, bits); }
CONCLAVE_PORTABLE Vec splat(float value) { return value - Vec{}; }
CONCLAVE_PORTABLE Vec max(Vec a, Vec b) { return a > b ? a : b; }

CONCLAVE_PORTABLE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < lanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Returns `value` in the first `count` lanes and `filler` in the rest.
CONCLAVE_PORTABLE Vec first(int64_t count, Vec value, float filler = 0) {
  return count >= lanes ? value : lane_numbers() < static_cast<int>(count) ? value : splat(filler);
}

// Lane i gets lane i ^ distance.
CONCLAVE_PORTABLE Vec swapped(Vec value, int distance) {
#ifdef __clang__
  Vec partner{};
  for (int lane = 0; lane < lanes; ++lane) partner[lane] = value[lane ^ distance];
  return partner;
#else
  return __builtin_shuffle(value, lane_numbers() ^ distance);
#endif
}

template <class Combine>
CONCLAVE_PORTABLE float fold(Vec value, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, swapped(value, distance));
  return value[0];
}

CONCLAVE_PORTABLE float sum_of(Vec value) {
#ifdef CONCLAVE_NEON
  return vaddvq_f32(value);
#else
  return fold(value, [](Vec a, Vec b) { return a + b; });
#endif
}

CONCLAVE_PORTABLE float max_of(Vec value) {
  return fold(value, [](Vec a, Vec b) { return max(a, b); });
}

CONCLAVE_PORTABLE Vec sqrt(Vec value) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(value);
#elif defined(CONCLAVE_NEON)
  return vsqrtq_f32(value);
#else
  for (int lane = 0; lane < lanes; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
#endif
}

// 1 / value, for a result that is rounded to `type`.
CONCLAVE_PORTABLE Vec reciprocal_for([[maybe_unused]] Type type, Vec value) {
#ifdef __AVX512F__
  const Vec estimate = _mm512_maskz_rcp14_ps(0xffff, value);
  return type == Type::bf16 ? estimate : estimate + estimate * (1.0F - value * estimate);
#else
  return 1.0F / value;
#endif
}

constexpr int64_t cache_line = 64;

// Prefetches a range of memory into the L2 cache.
CONCLAVE_PORTABLE void prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += cache_line)
    __builtin_prefetch(static_cast<const char*>(start) + at, 0, 2);
}

// Prefetches the row that a loop over `rows` rows will need some steps after `row`. The hardware
// does not do that for short rows that lie far apart, such as one head's.
CONCLAVE_PORTABLE void prefetch_ahead(const Matrix& matrix, int64_t row, int64_t rows,
                                      int64_t columns) {
  constexpr int64_t distance = 16;
  prefetch(matrix.row(smaller(row + distance, rows - 1)), columns * size_of(matrix.type));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 can mask whole words only.
CONCLAVE_PORTABLE __m256i word_mask(int64_t bytes) {
  return __builtin_bit_cast(__m256i, lane_numbers() < static_cast<int>(bytes / 4));
}
#endif

// Copies an even number of bytes, fewer than a vector has. On Arm it must not call memcpy: no
// vector register survives a call, so GCC would keep all of a product's sums on the stack.
CONCLAVE_PORTABLE void copy_part(void* target, const void* source, int64_t bytes) {
#ifdef CONCLAVE_NEON
#pragma GCC unroll 3
  for (int64_t size = 8; size >= 2; size /= 2) {
    const int64_t at = bytes & -(2 * size);
    if (bytes & size)
      std::memcpy(static_cast<char*>(target) + at, static_cast<const char*>(source) + at, size);
  }
#else
  std::memcpy(target, source, bytes);
#endif
}

// Reads up to `bytes` bytes into a vector and zeroes the rest. `bytes` may be any number, even
// negative.
template <class Vector>
CONCLAVE_PORTABLE Vector read(const void* source, int64_t bytes) {
  Vector value{};
  if (bytes >= static_cast<int64_t>(sizeof value)) [[likely]] {
    std::memcpy(&value, source, sizeof value);
  } else if (bytes > 0) {
#ifdef __AVX512F__
    const uint64_t mask = (uint64_t{1} << bytes) - 1;
    if constexpr (sizeof value == 64) {
      return __builtin_bit_cast(Vector, _mm512_maskz_loadu_epi8(mask, source));
    } else {
      return __builtin_bit_cast(Vector, _mm256_maskz_loadu_epi8(mask, source));
    }
#else
#ifdef __AVX2__
    if (bytes % 4 == 0) {
      const __m256i words =
          _mm256_maskload_epi32(static_cast<const int*>(source), word_mask(bytes));
      std::memcpy(&value, &words, sizeof value);
      return value;
    }
#endif
    Vector partial{};  // a separate variable, so that `value` stays in a register
    copy_part(&partial, source, bytes);
    return partial;
#endif
  }
  return value;
}

template <class Vector>
CONCLAVE_PORTABLE void write(void* target, Vector value, int64_t bytes) {
  if (bytes >= static_cast<int64_t>(sizeof value)) [[likely]] {
    std::memcpy(target, &value, sizeof value);
  } else if (bytes > 0) {
#ifdef __AVX512F__
    const uint64_t mask = (uint64_t{1} << bytes) - 1;
    if constexpr (sizeof value == 64) {
      _mm512_mask_storeu_epi8(target, mask, __builtin_bit_cast(__m512i, value));
    } else {
      _mm256_mask_storeu_epi8(target, mask, __builtin_bit_cast(__m256i, value));
    }
#else
#ifdef __AVX2__
    if (bytes % 4 == 0) {
      __m256i words{};
      std::memcpy(&words, &value, sizeof value);
      return _mm256_maskstore_epi32(static_cast<int*>(target), word_mask(bytes), words);
    }
#endif
    const Vector partial = value;
    copy_part(target, &partial, bytes);
#endif
  }
}

// Rounds to the nearest bf16, ties to even, in the upper half of each word. The lower half is
// unspecified.
CONCLAVE_PORTABLE Bits round_to_bf16(Vec value) {
  const Bits bits = bits_of(value);
  const Bits rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return (bits & 0x7fffffff) > 0x7f800000 ? Bits{} + 0x7fc00000 : rounded;
}

CONCLAVE_PORTABLE Halves narrow(Vec value) {
#if defined(__AVX512BF16__)
  return __builtin_bit_cast(Halves, _mm512_cvtneps_pbh(value));
#elif defined(CONCLAVE_NEON_BF16)
  return __builtin_bit_cast(Halves, vcvt_bf16_f32(value));
#elif defined(CONCLAVE_NEON)
  return vshrn_n_u32(round_to_bf16(value), 16);
#else
  return __builtin_convertvector(round_to_bf16(value) >> 16, Halves);
#endif
}

// Converts `low` and then `high` to bf16, packed two to a word in one vector.
CONCLAVE_PORTABLE Vec narrow(Vec low, Vec high) {
#if defined(__AVX512BF16__)
  return __builtin_bit_cast(Vec, _mm512_cvtne2ps_pbh(high, low));
#elif defined(CONCLAVE_NEON_BF16)
  return __builtin_bit_cast(Vec, vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
#elif defined(CONCLAVE_NEON)
  return __builtin_bit_cast(Vec, vcombine_u16(narrow(low), narrow(high)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i quarters =
      _mm256_packus_epi32(__builtin_bit_cast(__m256i, round_to_bf16(low) >> 16),
                          __builtin_bit_cast(__m256i, round_to_bf16(high) >> 16));
  return __builtin_bit_cast(Vec, _mm256_permute4x64_epi64(quarters, 0xd8));
#else
  const Halves halves[2] = {narrow(low), narrow(high)};
  return read<Vec>(halves, sizeof halves);
#endif
}

// Converts both to bf16. Word i has even[i] in its lower half, and odd[i] in its upper.
CONCLAVE_PORTABLE Vec interleave(Vec even, Vec odd) {
#if defined(__AVX512BF16__)
  const Ints sources = lane_numbers() | (lane_numbers() + lanes) << 16;
  return __builtin_bit_cast(
      Vec, _mm512_maskz_permutexvar_epi16(0xffffffff, __builtin_bit_cast(__m512i, sources),
                                          __builtin_bit_cast(__m512i, narrow(even, odd))));
#elif defined(CONCLAVE_NEON)
  return floats_of(vsliq_n_u32(vmovl_u16(narrow(even)), vmovl_u16(narrow(odd)), 16));
#else
  return floats_of(round_to_bf16(even) >> 16 | (round_to_bf16(odd) & 0xffff0000));
#endif
}

#if defined(__AVX512BF16__) || defined(CONCLAVE_NEON_BF16)
#define CONCLAVE_MULTIPLIES_BF16

// Adds to each lane of `sum` the dot product of the two bf16 values in that word of `a` and of `b`.
CONCLAVE_PORTABLE Vec add_pair_products(Vec sum, Vec a, Vec b) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
#else
  return vbfdotq_f32(sum, __builtin_bit_cast(bfloat16x8_t, a), __builtin_bit_cast(bfloat16x8_t, b));
#endif
}
#endif

// Zero-extends each 16-bit value to a word. It uses intrinsics, because GCC would convert half a
// vector at a time.
CONCLAVE_PORTABLE Bits widen(Halves halves) {
#if defined(__AVX512F__)
  return __builtin_bit_cast(
      Bits, _mm512_maskz_cvtepu16_epi32(0xffff, __builtin_bit_cast(__m256i, halves)));
#elif defined(__AVX2__)
  return __builtin_bit_cast(Bits, _mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, halves)));
#elif defined(CONCLAVE_NEON)
  return vmovl_u16(halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

CONCLAVE_PORTABLE Vec interleave(Halves even, Halves odd) {
#ifdef __AVX512F__
  const Ints sources = lane_numbers() | (lane_numbers() + 2 * lanes) << 16;
  const auto whole = [](Halves halves) {
    return _mm512_castsi256_si512(__builtin_bit_cast(__m256i, halves));
  };
  return __builtin_bit_cast(
      Vec,
      _mm512_permutex2var_epi16(whole(even), __builtin_bit_cast(__m512i, sources), whole(odd)));
#else
  return floats_of(widen(even) | widen(odd) << 16);
#endif
}

// Loads elements [offset, offset + count) of a row as fp32. Lanes past `count` are zero, and their
// memory is not read.
CONCLAVE_PORTABLE Vec load(const void* row, Type type, int64_t offset, int64_t count = lanes) {
  if (type == Type::fp32) return read<Vec>(static_cast<const float*>(row) + offset, 4 * count);
  const auto halves = read<Halves>(static_cast<const uint16_t*>(row) + offset, 2 * count);
  return floats_of(widen(halves) << 16);
}

CONCLAVE_PORTABLE Vec load(const float* row, int64_t offset, int64_t count = lanes) {
  return load(row, Type::fp32, offset, count);
}

CONCLAVE_PORTABLE void store(void* row, Type type, int64_t offset, Vec value,
                             int64_t count = lanes) {
  if (type == Type::fp32) {
    write(static_cast<float*>(row) + offset, value, 4 * count);
  } else {
    write(static_cast<uint16_t*>(row) + offset, narrow(value), 2 * count);
  }
}

CONCLAVE_PORTABLE void store(float* row, int64_t offset, Vec value, int64_t count = lanes) {
  store(row, Type::fp32, offset, value, count);
}

// Calls body(offset, count) for each vector of [0, size). `count` is the constant `lanes`, except
// in a final partial vector.
template <class Body>
CONCLAVE_PORTABLE void for_each_vector(int64_t size, Body body) {
  int64_t offset = 0;
  for (; offset + lanes <= size; offset += lanes) body(offset, lanes);
  if (offset < size) body(offset, size - offset);
}

// The relative error is under 3e-7 for x in [-87, 87]. The result is zero below that range and
// exp(87) above it. NaN stays NaN.
CONCLAVE_PORTABLE Vec exp(Vec x) {
  constexpr float shifter = 12582912.0F;  // 1.5 * 2^23: adding it rounds to an integer
  const Vec bounded = x > 87.0F ? splat(87.0F) : x;
  const Vec shifted = bounded * 1.44269504F + shifter;
  const Vec power = shifted - shifter;
  const Vec r = (bounded - power * 0.693359375F) + power * 2.12194440e-4F;
  Vec series = splat(1.0F / 720);
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  const Vec result = series * floats_of((bits_of(shifted) + 127) << 23);
  return x < -87.0F ? Vec{} : result;
}

// exp(x) for a result that is rounded to `type`. For bf16 the relative error may reach 1e-5, and
// there is no upper bound.
CONCLAVE_PORTABLE Vec exp_for([[maybe_unused]] Type type, Vec x) {
#ifdef __AVX512F__
  if (type == Type::bf16) {
    const Vec power = x * 1.44269504F;
    const Vec r = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Vec series =
        1.0F + r * (0.693044835F + r * (0.241280281F + r * (0.052242312F + r * 0.013426785F)));
    return _mm512_maskz_scalef_ps(0xffff, series, power);
  }
#endif
  return exp(x);
}

// Transposes a lanes x lanes block: log2(lanes) rounds of interleaving rows i and i + lanes / 2.
CONCLAVE_PORTABLE void transpose(Vec* block) {
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    Vec next[lanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < lanes / 2; ++i) {
      const Vec a = block[i];
      const Vec b = block[i + lanes / 2];
#if defined(__AVX512F__)
      next[2 * i] =
          __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29,
                                                14, 30, 15, 31);
#elif defined(__AVX2__)
      next[2 * i] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
      next[2 * i + 1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
#else
      next[2 * i] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
      next[2 * i + 1] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
#endif
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) block[i] = next[i];
  }
}

}  // namespace
}  // namespace conclave::cpu
