#pragma once

#include "core/data/text/decompress.h"

namespace conclave {

// A text file's bytes, whether it is plain, gzip or zstd, without its byte-order mark.
// A fault in the file is an InputError that names it.
class TextStream {
 public:
  enum class Zeros : std::uint8_t { mean_binary, allowed };

  // Refuses UTF-16, Parquet and other binary files, by name.
  explicit TextStream(const Path& path, Zeros zeros = Zeros::mean_binary);

  // Binary, and not of a kind that text is kept in: a picture, say.
  static bool is_unknown_binary(const Path& path);

  // Appends about `count` bytes, or returns false at the end.
  bool read(std::string& text, size_t count);

  [[nodiscard]] int64_t stored_bytes_read() const { return source_->stored_bytes_read(); }

 private:
  std::unique_ptr<ByteSource> source_;
  std::string head_;
};

}  // namespace conclave
