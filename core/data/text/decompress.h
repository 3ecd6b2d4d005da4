#pragma once

#include "core/util/files.h"

namespace conclave {

// A file's bytes from first to last, decompressed if it is gzip or zstd. Such a file may have many
// members, with zeros between and after them. Anything else there is refused, with its offset.
class ByteSource {
 public:
  static std::unique_ptr<ByteSource> open(const Path& path);

  virtual ~ByteSource() = default;

  // Fills `out`, unless the end comes first. Returns the count.
  virtual size_t read(std::span<char> out) = 0;

  [[nodiscard]] int64_t stored_bytes_read() const { return position_; }

 protected:
  explicit ByteSource(const Path& path) : file_(path) {}

  size_t read_stored(std::span<char> out);

  InputFile file_;
  int64_t position_ = 0;
};

}  // namespace conclave
