#pragma once

// Tokenized conversations, as the cache keeps them. A file is int32 values: a magic number and a
// version, and then each example as its length and its tokens. A trained token is stored as ~id.

#include <functional>

#include "core/tokenizer/tokenizer.h"
#include "core/util/files.h"

namespace conclave {

// Examples of mapped files. Copies and slices share the files.
class Examples {
 public:
  using Stored = std::span<const int32_t>;

  Examples() = default;
  // A file that is not whole is an InputError.
  explicit Examples(const Path& file);

  [[nodiscard]] int64_t size() const { return std::ssize(list_); }
  [[nodiscard]] Stored operator[](int64_t index) const { return list_[index]; }
  [[nodiscard]] Examples slice(int64_t begin, int64_t end) const;
  void append(const Examples& other);

  static bool is_trained(int32_t stored) { return stored < 0; }
  static int32_t id_of(int32_t stored) { return stored < 0 ? ~stored : stored; }

 private:
  std::vector<MappedFile> files_;
  std::vector<Stored> list_;
};

// Renders and tokenizes the rows of the files into a new file. `date` is what a template takes for
// today. Returns the number of input bytes that the tokenizer has no token for.
int64_t write_examples(const Path& output, const std::vector<Path>& files,
                       const SharedTokenizer& tokenizer, const std::string& date,
                       const std::function<void(int64_t rows)>& on_progress);

}  // namespace conclave
