#pragma once

#include <functional>

#include "core/util/files.h"

namespace conclave {

// A text file's bytes, whether it is plain, gzip or zstd, without its byte-order mark.
// Every fault is an InputError that names the file.
class TextStream {
 public:
  enum class Zeros : std::uint8_t { mean_binary, allowed };

  // Refuses UTF-16, Parquet and other binary files, by name.
  explicit TextStream(const Path& path, Zeros zeros = Zeros::mean_binary);

  // Binary, and not of a kind that text is kept in: a picture, say.
  static bool is_unknown_binary(const Path& path);

  // Appends about `count` bytes, or returns false at the end.
  bool read(std::string& text, size_t count);

  [[nodiscard]] int64_t stored_bytes_read() const { return source_->position; }

  struct Source {
    virtual ~Source() = default;
    virtual size_t read(std::span<char> out) = 0;  // zero only at the end
    int64_t position = 0;
  };

 private:
  std::unique_ptr<Source> source_;
  std::string head_;
};

}  // namespace conclave
