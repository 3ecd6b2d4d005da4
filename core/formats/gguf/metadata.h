#pragma once

// Serialises the key-value metadata in a GGUF file's header.

#include "core/formats/export.h"
#include "core/formats/gguf/gguf.h"

namespace conclave {

template <class Number>
std::string gguf_bytes(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string gguf_bytes(const std::string& text) {
  return gguf_bytes(uint64_t{text.size()}) + text;
}

inline std::string gguf_bytes(GgufValue type) { return gguf_bytes(static_cast<uint32_t>(type)); }

class GgufMetadata {
 public:
  void whole(const std::string& key, int64_t value) {
    add(key, GgufValue::u32, gguf_bytes(static_cast<uint32_t>(value)));
  }
  void integer(const std::string& key, int32_t value) {
    add(key, GgufValue::i32, gguf_bytes(value));
  }
  void real(const std::string& key, double value) {
    add(key, GgufValue::f32, gguf_bytes(static_cast<float>(value)));
  }
  void flag(const std::string& key, bool value) { add(key, GgufValue::boolean, gguf_bytes(value)); }
  void text(const std::string& key, const std::string& value) {
    add(key, GgufValue::text, gguf_bytes(value));
  }

  template <class Item>
  void list(const std::string& key, GgufValue type, const std::vector<Item>& items) {
    add(key, GgufValue::list, gguf_bytes(type) + gguf_bytes(uint64_t{items.size()}));
    for (const Item& item : items) bytes_ += gguf_bytes(item);
  }

  [[nodiscard]] std::string bytes() const { return gguf_bytes(count_) + bytes_; }

 private:
  void add(const std::string& key, GgufValue type, const std::string& value) {
    bytes_ += gguf_bytes(key) + gguf_bytes(type) + value;
    ++count_;
  }

  std::string bytes_;
  uint64_t count_ = 0;
};

// Adds the tokenizer, the chat template and the sampling settings, and returns warnings. If
// llama.cpp cannot reproduce the tokenizer's ids, throws an InputError that names the setting.
std::vector<std::string> describe_tokenizer(const ExportedModel& exported, GgufMetadata& metadata);

}  // namespace conclave
