#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace conclave {

// Each byte is its own token, and one more token ends a text.
struct ByteTokenizer {
  static constexpr std::string_view name = "bytes";
  static constexpr int32_t end_of_text = 256;
  static constexpr int64_t vocab_size = 257;

  static std::vector<int32_t> encode(std::string_view text);
};

// Turns a stream of bytes into valid UTF-8: it holds back a character until it is whole, and
// replaces bytes that cannot be part of one.
class Utf8Stream {
 public:
  std::string push(char byte);
  std::string finish();

 private:
  std::string pending_;
};

}  // namespace conclave
