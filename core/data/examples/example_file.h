#pragma once

// Tokenized conversations, as the cache keeps them. A file is int32 values: a magic number and a
// version, and then each example as its length and its tokens. A trained token is stored as ~id.
// A mark comes before each example that is from the same row as the one before it. Another
// mark follows an example that has a note, and then come the note's size and its padded bytes.

#include <functional>

#include "core/data/text/documents.h"

namespace conclave {

struct RowCounts;

// Examples of mapped files. Copies and slices share the files.
class Examples {
 public:
  using Stored = std::span<const int32_t>;

  Examples() = default;
  // A file that is not whole is an InputError.
  explicit Examples(const Path& file);

  [[nodiscard]] int64_t size() const { return std::ssize(list_); }
  [[nodiscard]] Stored operator[](int64_t index) const { return list_[index]; }
  [[nodiscard]] std::string_view note(int64_t index) const { return notes_[index]; }
  [[nodiscard]] Examples slice(int64_t begin, int64_t end) const;
  void append(const Examples& other);

  // The examples [begin, end) are those of one row.
  struct RowSpan {
    int64_t begin;
    int64_t end;
    int64_t context;  // the least that fits each of them: the last token is only a target
  };
  [[nodiscard]] std::vector<RowSpan> rows() const;

  static bool is_trained(int32_t stored) { return stored < 0; }
  static int32_t id_of(int32_t stored) { return stored < 0 ? ~stored : stored; }

 private:
  std::vector<MappedFile> files_;
  std::vector<Stored> list_;
  std::vector<std::string_view> notes_;
  std::vector<bool> continues_row_;
};

// Stores what encode_rows gives in a new file.
RowCounts write_examples(const Path& output, const std::vector<Path>& files,
                         const DocumentOptions& options, const SharedTokenizer& tokenizer,
                         const std::string& date,
                         const std::function<void(int64_t rows)>& on_progress);

}  // namespace conclave
