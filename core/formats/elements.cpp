#include "core/formats/elements.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <bit>
#include <cstring>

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

}  // namespace

void decode_elements(const char* bytes, ElementType type, std::span<float> out) {
  if (type == ElementType::fp32) decode_as<float>(bytes, out);
  if (type == ElementType::fp16) decode_as<c10::Half>(bytes, out);
  if (type == ElementType::bf16) decode_as<c10::BFloat16>(bytes, out);
}

}  // namespace conclave
