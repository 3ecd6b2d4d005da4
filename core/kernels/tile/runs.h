#pragma once

// A run is 32 consecutive elements of a quantised row, which share a scale in every format that a
// weight can be held in. One thread fetches a run's bytes, and later decodes them in registers.
//
// Neighbouring threads read different rows, so every load is slow, and only whole, aligned Words
// are loaded. The stack of matrices must therefore start and end at multiples of 16 bytes.

#include <cstddef>

#include "core/elements/blocks.h"
#include "core/kernels/warp/pack.h"

namespace conclave::tile {

using warp::Words;

constexpr int run_size = 32;

// The size of a row of whole blocks, or the offset of a block that starts at this column.
CONCLAVE_PORTABLE int32_t bytes_before(ElementType format, uint32_t column) {
  if (format == Q4KBlock::type) return column / Q4KBlock::size * sizeof(Q4KBlock);
  if (format == Fp8Block::type) return column / Fp8Block::size * sizeof(Fp8Block);
  if (format == Q8Block::type) return column / run_size * sizeof(Q8Block);
  return column / run_size * (format == Mxfp4Block::type ? sizeof(Mxfp4Block) : sizeof(Int4Block));
}

class Run {
 public:
  // Starts the loads of the run at `column` of `row`. A run that is not fetched decodes to zeros.
  CONCLAVE_PORTABLE void fetch(ElementType format, const char* row, uint32_t column) {
    const char* block = row + bytes_before(format, column);
    if (format == Q4KBlock::type) {
      const char* codes = block + offsetof(Q4KBlock, codes) + column % Q4KBlock::size / 64 * 32;
      load<0>(block);
      load<1>(codes);
      load<2>(codes + sizeof(Words));
      place_ = column % Q4KBlock::size / run_size;
      return;
    }
    const char* first = block;
    uint32_t size = bytes_before(format, run_size);
    if (format == Fp8Block::type) {
      first += offsetof(Fp8Block, codes) + column % Fp8Block::size;
      size = run_size;
    }
    place_ = reinterpret_cast<uintptr_t>(first) % sizeof(Words);
    first -= place_;
    load<0>(first);
    load<1>(first + sizeof(Words));
    if (place_ + size > 2 * sizeof(Words)) load<2>(first + 2 * sizeof(Words));
    if (format == Fp8Block::type)
      words_[11] = warp::counted_access<uint32_t>(const_cast<char*>(block));
  }

  CONCLAVE_PORTABLE void skip() { place_ = absent; }

  // Calls store(i, chunk) with each 8 of the values, in bf16. They are those of decode_run.
  template <class Store>
  CONCLAVE_PORTABLE void decode(ElementType format, Store store) const {
    const Codes codes = place_ == absent ? Codes{} : codes_of(format);
    const auto store_all = [&](auto code_of) {
      CONCLAVE_UNROLL
      for (int i = 0; i < run_size / warp::pack_size; ++i) {
        store(i, warp::to_bf16(warp::make_pack([&](int j) {
                return codes.scale * code_of(codes.bytes[2 * i + j / 4], j % 4) - codes.minimum;
              })));
      }
    };
    // Both are exact, and avoid conversion instructions, which run at a fraction of the rate.
    if (format == Fp8Block::type || format == Mxfp4Block::type) {
      const float unit = format == Fp8Block::type ? 0x1p120F : 0x1p126F;
      store_all([&](uint32_t word, int i) {
        const int32_t widened = static_cast<int32_t>(word << (24 - 8 * i)) >> 4;
        return same_bits<float>(static_cast<uint32_t>(widened) & 0x87f00000) * unit;
      });
    } else {
      const float zero = 0x1p23F + (format == Q8Block::type ? 128.0F : 0.0F) +
                         (format == Int4Block::type ? 8.0F : 0.0F);
      store_all([&](uint32_t word, int i) {
        return same_bits<float>(warp::permute_bytes(word, 0x4b000000, 0x7440 + i)) - zero;
      });
    }
  }

 private:
  static constexpr uint32_t absent = ~0U;
  static constexpr uint32_t low_nibbles = 0x0f0f0f0f;

  // A byte for each element: a whole number without a sign, or a small float with E4M3's fields.
  struct Codes {
    uint32_t bytes[run_size / 4];
    float scale;
    float minimum;
  };

  template <int Index>
  CONCLAVE_PORTABLE void load(const char* address) {
    const Words loaded = warp::counted_access<Words>(const_cast<char*>(address));
    CONCLAVE_UNROLL
    for (int i = 0; i < 4; ++i) words_[4 * Index + i] = loaded.bits[i];
  }

  [[nodiscard]] CONCLAVE_PORTABLE Codes codes_of(ElementType format) const {
    if (format == Q4KBlock::type) return codes_of_q4_k();
    // Registers cannot be indexed, so the bytes move to the front by 8, by 4 and by the rest.
    uint32_t own[10];
    CONCLAVE_UNROLL
    for (int i = 0; i < 10; ++i) own[i] = (place_ & 8) != 0 ? words_[i + 2] : words_[i];
    CONCLAVE_UNROLL
    for (int i = 0; i < 9; ++i) own[i] = (place_ & 4) != 0 ? own[i + 1] : own[i];
    const auto word = [&](int i, uint32_t bytes) {
      return static_cast<uint32_t>((uint64_t{own[i + 1]} << 32 | own[i]) >> 8 * bytes);
    };
    const uint32_t rest = place_ % 4;
    Codes codes{};
    if (format == Q8Block::type || format == Fp8Block::type) {
      const bool is_q8 = format == Q8Block::type;
      codes.scale = is_q8 ? from_fp16(word(0, rest) & 0xffff) : same_bits<float>(words_[11]);
      CONCLAVE_UNROLL
      for (int i = 0; i < 8; ++i) codes.bytes[i] = is_q8 ? word(i, rest + 2) ^ 0x80808080 : own[i];
      return codes;
    }
    const bool is_mxfp4 = format == Mxfp4Block::type;
    codes.scale = is_mxfp4 ? from_e8m0(word(0, rest) & 0xff) : same_bits<float>(own[0]);
    CONCLAVE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32_t nibbles = word(i % 4, is_mxfp4 ? rest + 1 : 4) >> (i / 4 * 4) & low_nibbles;
      codes.bytes[i] =
          is_mxfp4 ? (nibbles & 0x08080808) << 4 | (nibbles & 0x07070707) << 2 : nibbles;
    }
    return codes;
  }

  // See Q4KBlock::scales.
  [[nodiscard]] CONCLAVE_PORTABLE Codes codes_of_q4_k() const {
    const uint32_t shift = place_ % 4 * 8;
    const auto six_bits = [&](uint32_t first, uint32_t low) {
      const uint32_t own = first >> shift;
      return static_cast<float>(place_ < 4 ? own & 63 : (low >> shift & 15) | (own >> 2 & 48));
    };
    Codes codes{.bytes = {},
                .scale = from_fp16(words_[0] & 0xffff) * six_bits(words_[1], words_[3]),
                .minimum = from_fp16(words_[0] >> 16) * six_bits(words_[2], words_[3] >> 4)};
    CONCLAVE_UNROLL
    for (int i = 0; i < 8; ++i) codes.bytes[i] = words_[4 + i] >> (place_ % 2 * 4) & low_nibbles;
    return codes;
  }

  uint32_t words_[12]{};  // three Words; an FP8 run never reaches the last, which has its scale
  // Where the run's bytes start in them; or for Q4_K, which of its block's runs this is.
  uint32_t place_ = absent;
};

}  // namespace conclave::tile
