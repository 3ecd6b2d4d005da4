#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/util/files.h"

namespace conclave {

// The tokens of one file: an llm.c token file, mapped, or a text file as bytes.
class TokenFile {
 public:
  enum class Kind : std::uint8_t { text, tokens, wide_text, other };

  // Judged by the contents. `wide_text` is UTF-16 or UTF-32.
  static Kind kind_of(const Path& path);

  // Refuses what is neither text nor tokens. Text loses its byte-order mark, has CRLF turned into
  // LF, and ends with an end-of-text token unless it is empty.
  explicit TokenFile(Path path);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] bool is_text() const { return is_text_; }

  // Refuses an id that is not below `vocab_size`, naming the file and the offset.
  void read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const;

 private:
  void open_tokens();
  void open_text();

  Path path_;
  bool is_text_ = false;
  std::shared_ptr<const void> owner_;
  const char* data_ = nullptr;
  int64_t token_bytes_ = 2;
  int64_t size_ = 0;
};

}  // namespace conclave
