#include "core/formats/elements.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <bit>
#include <cstring>
#include <vector>

namespace conclave {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class Element>
void decode_as(const char* bytes, std::span<float> out) {
  for (float& value : out) {
    Element element;
    std::memcpy(&element, bytes, sizeof element);
    bytes += sizeof element;
    value = element;
  }
}

template <class Element>
std::string encode_as(std::span<const float> values) {
  const std::vector<Element> elements(values.begin(), values.end());
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(Element)};
}

}  // namespace

std::string encode_elements(std::span<const float> values, ElementType type) {
  if (type == ElementType::fp32) return encode_as<float>(values);
  return type == ElementType::fp16 ? encode_as<c10::Half>(values)
                                   : encode_as<c10::BFloat16>(values);
}

void decode_elements(const char* bytes, ElementType type, std::span<float> out) {
  if (type == ElementType::fp32) decode_as<float>(bytes, out);
  if (type == ElementType::fp16) decode_as<c10::Half>(bytes, out);
  if (type == ElementType::bf16) decode_as<c10::BFloat16>(bytes, out);
  if (type == ElementType::fp8) decode_as<c10::Float8_e4m3fn>(bytes, out);
  if (type == ElementType::u8) decode_as<uint8_t>(bytes, out);
}

}  // namespace conclave
