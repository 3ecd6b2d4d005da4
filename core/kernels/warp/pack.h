#pragma once

// A Pack is eight consecutive elements, which one lane loads and stores with 16-byte accesses and
// computes on in fp32.

#include <cmath>
#include <cstdint>

#include "core/util/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

namespace conclave::warp {

constexpr int pack_size = 8;

struct Pack {
  float values[pack_size];

  CONCLAVE_PORTABLE float operator[](int i) const { return values[i]; }
  CONCLAVE_PORTABLE float& operator[](int i) { return values[i]; }
};

template <class Element>
CONCLAVE_PORTABLE Pack make_pack(Element element) {
  Pack pack;
  for (int i = 0; i < pack_size; ++i) pack[i] = element(i);
  return pack;
}

CONCLAVE_PORTABLE Pack operator+(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return a[i] + b[i]; });
}

CONCLAVE_PORTABLE Pack operator-(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return a[i] - b[i]; });
}

CONCLAVE_PORTABLE Pack operator*(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return a[i] * b[i]; });
}

CONCLAVE_PORTABLE Pack operator*(const Pack& a, float factor) {
  return make_pack([&](int i) { return a[i] * factor; });
}

CONCLAVE_PORTABLE float sum_of(const Pack& pack) {
  float sum = 0;
  for (const float value : pack.values) sum += value;
  return sum;
}

// On a GPU these two are a few instructions each, and off by a few units in the last place.

CONCLAVE_PORTABLE float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return expf(x);
#endif
}

CONCLAVE_PORTABLE float fast_inverse(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

CONCLAVE_PORTABLE float sigmoid(float x) { return fast_inverse(1 + fast_exp(-x)); }

CONCLAVE_PORTABLE Pack sigmoid(const Pack& x) {
  return make_pack([&](int i) { return sigmoid(x[i]); });
}

// Each hexadecimal digit of `choice` picks a byte of the result: 0 to 3 from `low`, and 4 to 7 from
// `high`.
CONCLAVE_PORTABLE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choice) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, choice);
#else
  const auto byte = [both = uint64_t{high} << 32 | low, choice](int i) {
    return static_cast<uint32_t>(both >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
#endif
}

// Rounds two values to the nearest bf16, ties to even, in one word. `low` gets the lower address.
CONCLAVE_PORTABLE uint32_t to_bf16_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  return same_bits<uint32_t>(static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(low, high)));
#else
  const auto round = [](float value) -> uint32_t {
    const auto bits = same_bits<uint32_t>(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

// What one access of 16 bytes moves.
struct __attribute__((aligned(16), may_alias)) Words {
  uint32_t bits[4];
};

CONCLAVE_PORTABLE Words to_bf16(const Pack& pack) {
  return {{to_bf16_pair(pack[0], pack[1]), to_bf16_pair(pack[2], pack[3]),
           to_bf16_pair(pack[4], pack[5]), to_bf16_pair(pack[6], pack[7])}};
}

CONCLAVE_PORTABLE Pack from_bf16(const Words& words) {
  return make_pack([&](int i) {
    return same_bits<float>(i % 2 == 0 ? words.bits[i / 2] << 16 : words.bits[i / 2] & 0xffff0000);
  });
}

// Returns its argument, but keeps the compiler from moving what depends on it out of a loop. It
// would hold an epilogue's addresses in registers through the multiplication, and spill others.
CONCLAVE_PORTABLE int computed_here(int value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

// Asks for the cache line to be brought into the L2 cache.
CONCLAVE_PORTABLE void prefetch_line(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#else
  (void)*static_cast<const volatile char*>(address);  // so that the simulator checks the address
#endif
}

#ifdef CONCLAVE_EMULATED_WARP
// Reports an Array's memory access to the simulated GPU, which checks and counts it.
void note_array_access(const void* address, int bytes);
#endif

// Every access to bulk data goes through this, so that the simulated GPU can count its bytes.
template <class Target>
CONCLAVE_PORTABLE Target& counted_access(void* address) {
#ifdef CONCLAVE_EMULATED_WARP
  note_array_access(address, sizeof(Target));
#endif
  return *static_cast<Target*>(address);
}

// A pointer to fp32 or bf16 elements. `count` is the number of elements left from `offset`, and may
// be any number. A full, aligned Pack uses 16-byte accesses, and any other uses scalar ones.
// Elements past `count` read as zero and are not written.
class Array {
 public:
  Array() = default;
  CONCLAVE_PORTABLE Array(const void* data, bool is_bf16)
      : data_(static_cast<char*>(const_cast<void*>(data))), is_bf16_(is_bf16) {}
  CONCLAVE_PORTABLE explicit Array(const float* data) : Array(data, false) {}

  [[nodiscard]] CONCLAVE_PORTABLE bool exists() const { return data_ != nullptr; }

  [[nodiscard]] CONCLAVE_PORTABLE bool is_bf16() const { return is_bf16_; }
  [[nodiscard]] CONCLAVE_PORTABLE Array from(int64_t offset) const {
    return {address(offset), is_bf16_};
  }

  [[nodiscard]] CONCLAVE_PORTABLE float at(int64_t offset) const {
    if (!is_bf16_) return access<float>(offset);
    return same_bits<float>(static_cast<uint32_t>(access<uint16_t>(offset)) << 16);
  }

  CONCLAVE_PORTABLE void put(int64_t offset, float value) const {
    if (is_bf16_) {
      access<uint16_t>(offset) = static_cast<uint16_t>(to_bf16_pair(value, 0));
    } else {
      access<float>(offset) = value;
    }
  }

  [[nodiscard]] CONCLAVE_PORTABLE Pack load(int64_t offset, int64_t count) const {
    if (is_whole(offset, count)) return load_aligned(offset);
    return make_pack([&](int i) { return i < count ? at(offset + i) : 0.0F; });
  }

  CONCLAVE_PORTABLE void store(int64_t offset, int64_t count, const Pack& pack) const {
    if (is_whole(offset, count)) return store_aligned(offset, pack);
    for (int i = 0; i < pack_size; ++i) {
      if (i < count) put(offset + i, pack[i]);
    }
  }

  // The rest are for full Packs whose addresses are known to be multiples of 16 bytes.

  // Packs that lie `stride` apart, in bf16. Of fp32 values, part 0 is the nearest bf16, and each
  // further part is the nearest to what is left.
  CONCLAVE_PORTABLE void load_bf16(int32_t stride, int part, Words (&rows)[pack_size]) const {
    if (is_bf16_) {
      CONCLAVE_UNROLL
      for (int i = 0; i < pack_size; ++i) rows[i] = access<Words>(int64_t{i} * stride);
      return;
    }
    CONCLAVE_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      Pack rest = load_aligned(int64_t{i} * stride);
      CONCLAVE_NO_UNROLL
      for (int taken = 0; taken < part; ++taken) rest = rest - from_bf16(to_bf16(rest));
      rows[i] = to_bf16(rest);
    }
  }

  [[nodiscard]] CONCLAVE_PORTABLE Pack load_aligned(int64_t offset) const {
    const Words first = access<Words>(offset);
    if (is_bf16_) return from_bf16(first);
    const Words second = access<Words>(offset + 4);
    return make_pack([&](int i) { return same_bits<float>((i < 4 ? first : second).bits[i % 4]); });
  }

  // Both arrays must be bf16.
  CONCLAVE_PORTABLE void copy_aligned(int64_t offset, const Array& source, int64_t from) const {
    access<Words>(offset) = source.access<Words>(from);
  }

  CONCLAVE_PORTABLE void store_aligned(int64_t offset, const Pack& pack) const {
    if (is_bf16_) {
      access<Words>(offset) = to_bf16(pack);
    } else {
      const auto bits = [&](int i) { return same_bits<uint32_t>(pack[i]); };
      access<Words>(offset) = {{bits(0), bits(1), bits(2), bits(3)}};
      access<Words>(offset + 4) = {{bits(4), bits(5), bits(6), bits(7)}};
    }
  }

 private:
  [[nodiscard]] CONCLAVE_PORTABLE char* address(int64_t offset) const {
    return data_ + (offset << (is_bf16_ ? 1 : 2));
  }

  template <class Target>
  [[nodiscard]] CONCLAVE_PORTABLE Target& access(int64_t offset) const {
    return counted_access<Target>(address(offset));
  }

  [[nodiscard]] CONCLAVE_PORTABLE bool is_whole(int64_t offset, int64_t count) const {
    return count >= pack_size && reinterpret_cast<uintptr_t>(address(offset)) % 16 == 0;
  }

  char* data_ = nullptr;
  bool is_bf16_ = false;
};

// Distributes the Packs of [0, size) over the lanes, calling body(offset, elements remaining). A
// lane gets the same Packs in every loop of the same size, so it can read back its own writes
// without a sync.
template <class Lanes, class Body>
CONCLAVE_PORTABLE void for_each_pack(int64_t size, Lanes lanes, Body body) {
  for (int64_t at = lanes.index() * pack_size; at < size; at += Lanes::count * pack_size) {
    body(at, size - at);
  }
}

// Kernels over a flat range or over columns give each warp a span: a multiple of this many
// elements.
constexpr int64_t column_span = int64_t{32} * pack_size;

// Runs for_each_pack on span number `index` of [0, size).
template <class Lanes, class Body>
CONCLAVE_PORTABLE void for_each_pack_in_span(int64_t index, int64_t span, int64_t size, Lanes lanes,
                                             Body body) {
  const int64_t start = index * span;
  for_each_pack(smaller(span, size - start), lanes,
                [&](int64_t at, int64_t count) { body(start + at, count); });
}

}  // namespace conclave::warp
