#include "core/elements/elements.h"

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/elements/codecs.h"
#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class Element>
void decode_as(const char* bytes, std::span<float> out) {
  for (float& value : out) {
    Element element;
    std::memcpy(&element, bytes, sizeof element);
    bytes += sizeof element;
    value = static_cast<float>(element);
  }
}

template <class Element>
void encode_as(std::span<const float> values, char* bytes) {
  for (const Element element : values) {
    std::memcpy(bytes, &element, sizeof element);
    bytes += sizeof element;
  }
}

template <class Element>
constexpr ElementFormat only_read(ElementType type, std::string_view name,
                                  std::string_view in_safetensors) {
  return {.type = type,
          .name = name,
          .block_bytes = sizeof(Element),
          .in_safetensors = in_safetensors,
          .decode = decode_as<Element>};
}

template <class Element>
constexpr ElementFormat plain(ElementType type, std::string_view name,
                              std::string_view in_safetensors, uint32_t in_gguf,
                              std::string_view in_torch, std::optional<FloatGrid> grid,
                              double loss_gap) {
  ElementFormat format = only_read<Element>(type, name, in_safetensors);
  format.in_gguf = in_gguf;
  format.encode = encode_as<Element>;
  format.in_torch = in_torch;
  format.grid = grid;
  format.loss_gap = loss_gap;
  return format;
}

template <class Block>
constexpr ElementFormat quantised(std::string_view name, ElementType next,
                                  std::optional<uint32_t> in_gguf, double error) {
  return {.type = Block::type,
          .name = name,
          .block = Block::size,
          .block_bytes = sizeof(Block),
          .next = next,
          .in_gguf = in_gguf,
          .decode = Codec<Block>::decode,
          .encode = Codec<Block>::encode,
          .is_sound = Codec<Block>::is_sound,
          .loss_gap = 0.01 + 1.25 * error,
          .error = error};
}

constexpr std::array known_formats{
    plain<float>(ElementType::fp32, "fp32", "F32", 0, "float32", {}, 2e-4),
    plain<c10::Half>(ElementType::fp16, "fp16", "F16", 1, "float16", {{10, -14, 65504}}, 2.5e-3),
    plain<c10::BFloat16>(ElementType::bf16, "bf16", "BF16", 30, "bfloat16", {{7, -126, 0x1.fep127}},
                         1e-2),
    only_read<c10::Float8_e4m3fn>(ElementType::fp8, "fp8", "F8_E4M3"),
    only_read<uint8_t>(ElementType::u8, "u8", "U8"),
    only_read<int32_t>(ElementType::i32, "i32", "I32"),
    only_read<int64_t>(ElementType::i64, "i64", "I64"),
    quantised<Q8Block>("q8_0", ElementType::bf16, 8, 0.0054),
    quantised<Q6KBlock>("q6_k", ElementType::q8_0, 14, 0.018),
    quantised<Q5Block>("q5_0", ElementType::bf16, 6, 0.043),
    quantised<Q4KBlock>("q4_k", ElementType::q5_0, 12, 0.071),
    quantised<Mxfp4Block>("mxfp4", ElementType::bf16, 39, 0.115),
    quantised<Fp8Block>("block_fp8", ElementType::bf16, {}, 0.026),
    quantised<Int4Block>("int4", ElementType::bf16, {}, 0.095),
};

}  // namespace

std::span<const ElementFormat> element_formats() { return known_formats; }

const ElementFormat& format_of(ElementType type) {
  static_assert(std::ranges::is_sorted(known_formats, {}, &ElementFormat::type) &&
                known_formats.size() == static_cast<size_t>(known_formats.back().type) + 1);
  return known_formats[static_cast<size_t>(type)];
}

const ElementFormat& format_named(std::string_view name) {
  for (const ElementFormat& format : known_formats) {
    if (format.encode && format.name == name) return format;
    if (is_plain(format.type) && format.in_torch == name) return format;
  }
  return format_of(ElementType::fp32);
}

ElementType type_for_width(ElementType wanted, int64_t width) {
  while (width % format_of(wanted).block != 0) wanted = format_of(wanted).next;
  return wanted;
}

int64_t bytes_of(ElementType type, int64_t elements) {
  const ElementFormat& format = format_of(type);
  return ceil_div(elements, format.block) * format.block_bytes;
}

int64_t elements_in(ElementType type, int64_t bytes) {
  const ElementFormat& format = format_of(type);
  return bytes / format.block_bytes * format.block;
}

void decode_elements(const char* bytes, ElementType type, std::span<float> out) {
  const ElementFormat& format = format_of(type);
  if (std::ssize(out) % format.block != 0) fail("part of a block cannot be decoded");
  format.decode(bytes, out);
}

void encode_elements(std::span<const float> values, ElementType type, char* bytes) {
  const ElementFormat& format = format_of(type);
  if (!format.encode) fail("this element type can be read, but not written");
  if (std::ssize(values) % format.block != 0) fail("part of a block cannot be encoded");
  if (!is_quantised(type)) return format.encode(values, bytes);
  constexpr int64_t least_for_a_thread = 1 << 14;
  at::parallel_for(0, std::ssize(values) / format.block, least_for_a_thread / format.block,
                   [&](int64_t first, int64_t end) {
                     format.encode(
                         values.subspan(first * format.block, (end - first) * format.block),
                         bytes + first * format.block_bytes);
                   });
}

std::string encode_elements(std::span<const float> values, ElementType type) {
  std::string bytes(bytes_of(type, std::ssize(values)), '\0');
  encode_elements(values, type, bytes.data());
  return bytes;
}

std::optional<int64_t> first_damaged_block(std::string_view bytes, ElementType type) {
  const ElementFormat& format = format_of(type);
  const int64_t blocks = std::ssize(bytes) / format.block_bytes;
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the count of blocks bounds it.
  if (!format.is_sound || format.is_sound(bytes.data(), blocks)) return {};
  int64_t index = 0;
  while (format.is_sound(&bytes[index * format.block_bytes], 1)) ++index;
  return index;
}

}  // namespace conclave
