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

// A key that is set again keeps its place, and takes the new value.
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
    std::string value = gguf_bytes(type) + gguf_bytes(uint64_t{items.size()});
    for (const Item& item : items) value += gguf_bytes(item);
    add(key, GgufValue::list, value);
  }

  [[nodiscard]] std::string bytes() const {
    std::string all = gguf_bytes(uint64_t{entries_.size()});
    for (const auto& [key, value] : entries_) all += gguf_bytes(key) + value;
    return all;
  }

 private:
  using Entry = std::pair<std::string, std::string>;

  void add(const std::string& key, GgufValue type, const std::string& value) {
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    (found == entries_.end() ? entries_.emplace_back() : *found) =
        Entry{key, gguf_bytes(type) + value};
  }

  std::vector<Entry> entries_;
};

// Adds the tokenizer, the chat template and the sampling settings, and returns warnings. If
// llama.cpp cannot reproduce the tokenizer's ids, throws an InputError that names the setting.
std::vector<std::string> describe_tokenizer(const ExportedModel& exported, GgufMetadata& metadata);

}  // namespace conclave
