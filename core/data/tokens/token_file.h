#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/config.h"
#include "core/util/files.h"

namespace conclave {

// llm.c's header of 256 int32 values. Conclave's shards use it too, and store the tokenizer's
// fingerprint in fields that llm.c leaves zero.
struct TokenHeader {
  int32_t magic;
  int32_t version;
  uint32_t count;
  uint32_t shard_version;  // 0 in llm.c's own files
  uint64_t fingerprint;
  char unused[1000];

  static TokenHeader for_shard(int64_t token_bytes, int64_t count, uint64_t fingerprint);
};

// A memory-mapped file of token ids, in Conclave's, llm.c's, nanoGPT's or Megatron's format. Bad
// contents are an InputError that names the file.
class TokenFile {
 public:
  // Whether `path` is a token file: it starts with llm.c's magic number, or is named *.bin. Without
  // that number, a .bin is Megatron's if it has an .idx beside it, and otherwise nanoGPT's.
  static bool is_token_file(const Path& path);

  // `headerless` is the dtype of a nanoGPT file, which does not store it. Automatic means uint16.
  explicit TokenFile(Path path, TokenType headerless = TokenType::automatic);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] int64_t size() const { return size_; }
  // The fingerprint of the tokenizer that made the file, or zero if the file stores none.
  [[nodiscard]] uint64_t fingerprint() const { return fingerprint_; }

  // Whether uint16 was only assumed, and the file looks like uint32: every second value is tiny.
  [[nodiscard]] bool looks_32_bit() const;

  // Throws an InputError, with the offset, for a token id that is not below `vocab_size`.
  void read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const;
  void release_pages() const { file_.release_pages(); }

 private:
  // Numbered as in Megatron's index.
  enum class Type : std::uint8_t { u8 = 1, i8, i16, i32, i64, f64, f32, u16, u32 };

  void open_llmc();
  void open_megatron(const Path& index_path);
  void open_nanogpt(TokenType type);
  void expect_bytes(int64_t expected, const std::string& reason) const;

  template <class Id>
  void read_as(int64_t start, std::span<int32_t> out, int64_t vocab_size) const;

  Path path_;
  MappedFile file_;
  int64_t header_bytes_ = 0;
  Type type_ = Type::u16;
  bool is_type_assumed_ = false;
  int64_t size_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace conclave
