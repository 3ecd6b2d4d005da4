#pragma once

// The formats of a tensor's elements, in files and in memory. All are little-endian.

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "core/elements/element_type.h"

namespace conclave {

// The values of a floating-point type that is narrower than fp32.
struct FloatGrid {
  int fraction_bits;
  int least_exponent;
  double largest;
};

struct ElementFormat {
  ElementType type;
  std::string_view name;  // as users write it
  int64_t block = 1;      // the consecutive elements of a row that are encoded together
  int64_t block_bytes;
  ElementType next = ElementType::bf16;  // for a row that is not a whole number of blocks
  // What each kind of file calls it, if that can hold it.
  std::optional<std::string_view> in_safetensors;
  std::optional<uint32_t> in_gguf;
  // These take whole blocks. `encode` is null for a format that is only read, and `is_sound` for
  // one that is not quantised.
  void (*decode)(const char* bytes, std::span<float> out);
  void (*encode)(std::span<const float> values, char* bytes) = nullptr;
  bool (*is_sound)(const char* bytes, int64_t blocks) = nullptr;
  // The rest is for exports.
  std::string_view in_torch;
  std::optional<FloatGrid> grid;
  double loss_gap = 0;  // the share of one plus the loss that rounding to it may change
  double error = 0;     // a quantised format's relative RMS error, on normally distributed values
};

std::span<const ElementFormat> element_formats();
const ElementFormat& format_of(ElementType type);
// The format that is written and has this name, here or in PyTorch; or else fp32.
const ElementFormat& format_named(std::string_view name);
// `wanted`, or the first of those after it whose blocks divide a row of this width.
ElementType type_for_width(ElementType wanted, int64_t width);

// All of these take whole blocks, at any address.
void decode_elements(const char* bytes, ElementType type, std::span<float> out);
// A block's bytes depend on its own values alone, on any CPU and with any number of threads. Values
// that are not finite, or are beyond a quantised format's range, give a damaged block.
void encode_elements(std::span<const float> values, ElementType type, char* bytes);
std::string encode_elements(std::span<const float> values, ElementType type);
// The index of the first quantised block that could decode to a value that is not finite.
std::optional<int64_t> first_damaged_block(std::string_view bytes, ElementType type);

}  // namespace conclave
