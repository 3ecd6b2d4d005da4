#pragma once

#include <cstdint>

namespace conclave {

// Each has a row in the table of elements.cpp, and a quantised one has its layout in blocks.h.
enum class ElementType : std::uint8_t {
  fp32,
  fp16,
  bf16,
  // Parts of a publisher's quantised matrix, as its files hold them. fp8 is E4M3.
  fp8,
  u8,
  i32,
  i64,
  // Each row of a matrix is a whole number of blocks, and each block has its own scales.
  q8_0,
  q6_k,
  q5_0,
  q4_k,
  mxfp4,
  block_fp8,
  int4,
};

constexpr bool is_plain(ElementType type) { return type <= ElementType::bf16; }
constexpr bool is_quantised(ElementType type) { return type >= ElementType::q8_0; }
// Whether a weight may stay in this format in memory. The other two are only written to files.
constexpr bool can_be_held(ElementType type) {
  return is_quantised(type) && type != ElementType::q6_k && type != ElementType::q5_0;
}

// Of the blocks that hold this many elements.
int64_t bytes_of(ElementType type, int64_t elements = 1);
// Of the whole blocks in this many bytes.
int64_t elements_in(ElementType type, int64_t bytes);

}  // namespace conclave
