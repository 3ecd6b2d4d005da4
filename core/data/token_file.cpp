#include "core/data/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/data/tokenizer.h"
#include "core/util/error.h"

namespace conclave {
namespace {

struct LlmcFormat {
  int32_t magic;
  int32_t version;
  int64_t token_bytes;
};

constexpr std::array<LlmcFormat, 2> llmc_formats{{{20240520, 1, 2}, {20240801, 7, 4}}};
constexpr int64_t llmc_header_bytes = 1024;

template <class Integer>
Integer read_at(const char* data, int64_t index) {
  Integer value;
  std::memcpy(&value, data + index * sizeof value, sizeof value);
  return value;
}

const LlmcFormat* llmc_format(std::string_view bytes) {
  if (bytes.size() < sizeof(int32_t)) return nullptr;
  const auto found =
      std::ranges::find(llmc_formats, read_at<int32_t>(bytes.data(), 0), &LlmcFormat::magic);
  return found == llmc_formats.end() ? nullptr : &*found;
}

}  // namespace

TokenFile::Kind TokenFile::kind_of(const Path& path) {
  const MappedFile file(path);
  const std::string_view start = file.bytes().substr(0, 8192);
  if (llmc_format(start)) return Kind::tokens;
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) return Kind::wide_text;
  return start.find('\0') == std::string_view::npos ? Kind::text : Kind::other;
}

TokenFile::TokenFile(Path path) : path_(std::move(path)) {
  switch (kind_of(path_)) {
    case Kind::tokens:
      open_tokens();
      break;
    case Kind::text:
      open_text();
      break;
    case Kind::wide_text:
      reject(path_.string(), ": this text is UTF-16 or UTF-32; save it as UTF-8");
    case Kind::other:
      reject(path_.string(), ": this is neither UTF-8 text (it has zero bytes) nor an llm.c ",
             "token file (it lacks the magic number)");
  }
}

void TokenFile::open_tokens() {
  const auto file = std::make_shared<MappedFile>(path_);
  const std::string_view bytes = file->bytes();
  if (std::ssize(bytes) < llmc_header_bytes) {
    reject(path_.string(), ": this token file is truncated: it has ", bytes.size(),
           " bytes, and the header alone takes ", llmc_header_bytes);
  }
  const LlmcFormat& format = *llmc_format(bytes);
  if (const auto version = read_at<int32_t>(bytes.data(), 1); version != format.version) {
    reject(path_.string(), ": expected token file version ", format.version, ", found ", version);
  }
  token_bytes_ = format.token_bytes;
  size_ = read_at<uint32_t>(bytes.data(), 2);
  const int64_t expected = llmc_header_bytes + size_ * token_bytes_;
  if (std::ssize(bytes) != expected) {
    reject(path_.string(), ": this token file is ",
           std::ssize(bytes) < expected ? "truncated" : "too long", ": its header counts ", size_,
           " tokens, which take ", expected, " bytes, but it has ", bytes.size());
  }
  data_ = bytes.data() + llmc_header_bytes;
  owner_ = file;
}

void TokenFile::open_text() {
  const MappedFile file(path_);
  std::string_view text = file.bytes();
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  const auto tokens = std::make_shared<std::vector<uint16_t>>();
  tokens->reserve(text.size() + 1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (!text.substr(i).starts_with("\r\n")) tokens->push_back(static_cast<unsigned char>(text[i]));
  }
  if (!tokens->empty()) tokens->push_back(ByteTokenizer::end_of_text);
  is_text_ = true;
  size_ = std::ssize(*tokens);
  data_ = reinterpret_cast<const char*>(tokens->data());
  owner_ = tokens;
}

void TokenFile::read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const {
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t id = token_bytes_ == 2 ? read_at<uint16_t>(data_, start + i)
                                         : read_at<uint32_t>(data_, start + i);
    if (id >= vocab_size) {
      reject(path_.string(), ": the token at offset ", start + i, " has id ", id,
             ", but model.vocab_size is ", vocab_size);
    }
    out[i] = static_cast<int32_t>(id);
  }
}

}  // namespace conclave
