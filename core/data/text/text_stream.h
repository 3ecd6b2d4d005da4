#pragma once

#include "core/data/text/decompress.h"

namespace conclave {

// Reads a plain, gzip or zstd text file, without its byte-order mark. Bad contents are an
// InputError that names the file.
class TextStream {
 public:
  enum class Zeros : std::uint8_t { mean_binary, allowed };

  // Rejects UTF-16, Parquet and other binary files, with a message that names the format.
  explicit TextStream(const Path& path, Zeros zeros = Zeros::mean_binary);

  // Whether the file is binary (an image, say) and not in a known format that may hold text.
  static bool is_unknown_binary(const Path& path);

  // Appends about `count` bytes, or returns false at the end.
  bool read(std::string& text, size_t count);

  [[nodiscard]] int64_t stored_bytes_read() const { return source_->stored_bytes_read(); }

 private:
  std::unique_ptr<ByteSource> source_;
  std::string head_;
};

}  // namespace conclave
