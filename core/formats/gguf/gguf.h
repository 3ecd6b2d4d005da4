#pragma once

// GGUF version 3, which llama.cpp reads. export.h declares the writer.

#include <map>

#include "core/formats/families/foreign_weights.h"

namespace conclave {

constexpr int64_t gguf_alignment = 32;

enum class GgufValue : std::uint8_t { u32 = 4, i32 = 5, f32 = 6, boolean = 7, text = 8, list = 9 };

inline uint32_t gguf_type(ElementType type) { return format_of(type).in_gguf.value(); }

struct GgufHeader {
  std::string architecture;
  std::map<std::string, int64_t> numbers;  // the metadata values of type uint32, by key
  std::vector<StoredTensor> tensors;
  std::vector<int64_t> positions;  // in the file, of each tensor's first byte
};

// Checks that every tensor lies within the file. A type that we lack is an InputError.
GgufHeader read_gguf_header(const Path& path);

// Reads only the header.
WeightTensors open_gguf_tensors(const Path& path);

}  // namespace conclave
