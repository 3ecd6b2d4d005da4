#include "core/data/tokens/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/util/error.h"

namespace conclave {
namespace {

static_assert(sizeof(TokenHeader) == 1024);
constexpr int32_t narrow_magic = 20240520;  // version 1, uint16
constexpr int32_t wide_magic = 20240801;    // version 7, uint32
constexpr uint32_t shard_format_version = 1;

template <class Value>
Value read_at(std::string_view bytes, int64_t position) {
  Value value;
  std::memcpy(&value, bytes.data() + position, sizeof value);
  return value;
}

bool has_llmc_magic(std::string_view bytes) {
  if (bytes.size() < sizeof(int32_t)) return false;
  return read_at<int32_t>(bytes, 0) == narrow_magic || read_at<int32_t>(bytes, 0) == wide_magic;
}

}  // namespace

TokenHeader TokenHeader::for_shard(int64_t token_bytes, int64_t count, uint64_t fingerprint) {
  return {token_bytes == 2 ? narrow_magic : wide_magic, token_bytes == 2 ? 1 : 7,
          static_cast<uint32_t>(count), shard_format_version, fingerprint};
}

bool TokenFile::is_token_file(const Path& path) {
  return lower_case(path.extension()) == ".bin" || has_llmc_magic(MappedFile(path).bytes());
}

TokenFile::TokenFile(Path path, TokenType headerless) : path_(std::move(path)), file_(path_) {
  const Path index = Path(path_).replace_extension(".idx");
  if (has_llmc_magic(file_.bytes())) {
    open_llmc();
  } else if (std::filesystem::exists(index)) {
    open_megatron(index);
  } else {
    open_nanogpt(headerless);
  }
}

void TokenFile::expect_bytes(int64_t expected, const std::string& reason) const {
  const int64_t actual = std::ssize(file_.bytes());
  if (actual == expected) return;
  reject(path_.string(), ": this token file is ", actual < expected ? "truncated" : "too long",
         ": ", reason, " ", expected, " bytes, but it has ", actual);
}

void TokenFile::open_llmc() {
  header_bytes_ = sizeof(TokenHeader);
  if (std::ssize(file_.bytes()) < header_bytes_)
    expect_bytes(header_bytes_, "the header alone takes");
  const auto header = read_at<TokenHeader>(file_.bytes(), 0);
  const bool narrow = header.magic == narrow_magic;
  if (header.version != (narrow ? 1 : 7)) {
    reject(path_.string(), ": expected token file version ", narrow ? 1 : 7, ", found ",
           header.version);
  }
  if (header.shard_version > shard_format_version) {
    reject(path_.string(), ": this shard has format version ", header.shard_version,
           "; use a newer Conclave");
  }
  type_ = narrow ? Type::u16 : Type::u32;
  size_ = header.count;
  fingerprint_ = header.shard_version > 0 ? header.fingerprint : 0;
  expect_bytes(header_bytes_ + size_ * (narrow ? 2 : 4),
               concat("its header counts ", size_, " tokens, which take"));
}

// Sequences are contiguous in the .bin, so only the dtype and the size are read from the index.
void TokenFile::open_megatron(const Path& index_path) {
  using namespace std::string_view_literals;
  constexpr int64_t header = 34;
  const MappedFile index_file(index_path);
  const std::string_view index = index_file.bytes();
  if (index.size() < header || !index.starts_with("MMIDIDX\0\0\1\0\0\0\0\0\0\0"sv)) {
    reject(index_path.string(), ": this is not a Megatron index of version 1, or it is truncated");
  }
  constexpr std::array<int64_t, 9> widths{0, 1, 1, 2, 4, 8, 8, 4, 2};
  const auto type = read_at<uint8_t>(index, 17);
  if (type == 0 || type >= widths.size())
    reject(index_path.string(), ": unknown token type ", +type);
  const auto sequences = read_at<uint64_t>(index, 18);
  const auto documents = read_at<uint64_t>(index, 26);
  if (std::max(sequences, documents) > index.size() ||
      header + 12 * sequences + 8 * documents > index.size()) {
    reject(index_path.string(), ": this index is truncated");
  }
  type_ = static_cast<Type>(type);
  int64_t bytes = 0;
  if (const auto count = static_cast<int64_t>(sequences); count > 0) {
    const auto length = read_at<uint32_t>(index, header + 4 * (count - 1));
    const auto offset = read_at<uint64_t>(index, header + 12 * count - 8);
    if (offset >> 60 != 0) reject(index_path.string(), ": this index is damaged");
    bytes = static_cast<int64_t>(offset) + length * widths[type];
  }
  expect_bytes(bytes, concat(index_path.filename().string(), " describes"));
  size_ = bytes / widths[type];
}

void TokenFile::open_nanogpt(TokenType type) {
  const std::string_view bytes = file_.bytes();
  const int64_t width = type == TokenType::uint32 ? 4 : 2;
  type_ = width == 4 ? Type::u32 : Type::u16;
  is_type_assumed_ = type == TokenType::automatic;
  size_ = std::ssize(bytes) / width;
  if (bytes.size() % width != 0)
    expect_bytes(width * (size_ + 1), concat("as ", 8 * width, "-bit tokens it would have"));
  if (!is_type_assumed_ || bytes.size() <= sizeof(TokenHeader)) return;
  const auto header = read_at<TokenHeader>(bytes, 0);
  if (uint64_t{header.count} * 2 + sizeof header == bytes.size()) {
    reject(path_.string(), ": this has llm.c's header, but the unknown magic number ",
           header.magic);
  }
}

// The upper half of a 32-bit id is below 16 in any vocabulary of up to a million tokens.
bool TokenFile::looks_32_bit() const {
  if (!is_type_assumed_ || size_ % 2 != 0) return false;
  uint16_t lower = 0;
  uint16_t upper = 0;
  for (int64_t i = 0; i < std::min<int64_t>(size_ / 2, 4096); ++i) {
    lower = std::max(lower, read_at<uint16_t>(file_.bytes(), 4 * i));
    upper = std::max(upper, read_at<uint16_t>(file_.bytes(), 4 * i + 2));
  }
  return upper == 0 ? lower > 0 : upper < 16 && lower >= 256;
}

template <class Id>
void TokenFile::read_as(int64_t start, std::span<int32_t> out, int64_t vocab_size) const {
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const auto id = read_at<Id>(file_.bytes(), header_bytes_ + (start + i) * int64_t{sizeof(Id)});
    const auto value = static_cast<double>(id);
    if (!(value >= 0 && value < static_cast<double>(vocab_size))) {
      reject(path_.string(), ": the token at offset ", start + i, " has id ", +id,
             ", but model.vocab_size is ", vocab_size);
    }
    out[i] = static_cast<int32_t>(value);
  }
}

void TokenFile::read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const {
  static constexpr std::array readers{
      &TokenFile::read_as<uint8_t>, &TokenFile::read_as<int8_t>,   &TokenFile::read_as<int16_t>,
      &TokenFile::read_as<int32_t>, &TokenFile::read_as<int64_t>,  &TokenFile::read_as<double>,
      &TokenFile::read_as<float>,   &TokenFile::read_as<uint16_t>, &TokenFile::read_as<uint32_t>};
  (this->*readers[static_cast<size_t>(type_) - 1])(start, out, vocab_size);
}

}  // namespace conclave
