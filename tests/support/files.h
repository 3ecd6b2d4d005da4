#pragma once

#include <gmock/gmock.h>

#include <cstdlib>

#include "core/data/tokens/sequences.h"
#include "core/util/error.h"

namespace conclave {

// A temporary folder.
class Folder {
 public:
  Folder() {
    std::string name = std::filesystem::temp_directory_path() / "conclave-XXXXXX";
    path_ = mkdtemp(name.data());
  }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  [[nodiscard]] const Path& path() const { return path_; }

  // NOLINTNEXTLINE(modernize-use-nodiscard): the path is a convenience
  std::string write(const std::string& name, std::string_view contents) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    OutputFile(path_ / name).write(contents);
    return path_ / name;
  }

 private:
  Path path_;
};

// An llm.c token file of uint16_t or uint32_t.
template <class Token>
std::string token_file(const std::vector<Token>& tokens) {
  std::vector<int32_t> header{sizeof(Token) == 2 ? 20240520 : 20240801, sizeof(Token) == 2 ? 1 : 7,
                              static_cast<int32_t>(tokens.size())};
  header.resize(256);
  return std::string(reinterpret_cast<const char*>(header.data()), 1024)
      .append(reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(Token));
}

inline std::vector<int32_t> tokens_of(const Corpus& corpus, int64_t vocab_size = 257) {
  std::vector<int32_t> tokens(corpus.size());
  corpus.read(0, tokens, vocab_size);
  return tokens;
}

template <class... Parts>
auto rejected_with(const Parts&... parts) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(parts)...));
}

}  // namespace conclave
