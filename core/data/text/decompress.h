#pragma once

#include "core/util/files.h"

namespace conclave {

// Reads a file sequentially, decompressing it if it is gzip or zstd. A compressed file may have
// many members, with zero padding between and after them. Any other bytes there are an InputError
// that gives their offset.
class ByteSource {
 public:
  static std::unique_ptr<ByteSource> open(const Path& path);

  virtual ~ByteSource() = default;

  // Returns the number of bytes read, which is less than out.size() only at the end of the file.
  virtual size_t read(std::span<char> out) = 0;

  // Counts bytes as they are on disk, before decompression.
  [[nodiscard]] int64_t stored_bytes_read() const { return position_; }

 protected:
  explicit ByteSource(const Path& path) : file_(path) {}

  size_t read_stored(std::span<char> out);

  InputFile file_;
  int64_t position_ = 0;
};

}  // namespace conclave
