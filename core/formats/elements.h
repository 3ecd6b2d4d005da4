#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace conclave {

// The dtype of a stored tensor. All supported file formats are little-endian. The two types of
// one byte are only read: E4M3, and whole numbers.
enum class ElementType : std::uint8_t { fp32, fp16, bf16, fp8, u8 };

constexpr int64_t bytes_of(ElementType type) {
  return type == ElementType::fp32 ? 4 : type < ElementType::fp8 ? 2 : 1;
}

void decode_elements(const char* bytes, ElementType type, std::span<float> out);
std::string encode_elements(std::span<const float> values, ElementType type);

}  // namespace conclave
