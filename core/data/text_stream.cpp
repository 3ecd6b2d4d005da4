#include "core/data/text_stream.h"

#include <zlib.h>
#include <zstd.h>

#include <array>
#include <utility>

#include "core/util/error.h"

namespace conclave {
namespace {

using namespace std::string_view_literals;

// zlib passes on a file that is not compressed as it is.
class GzipOrPlain final : public TextStream::Source {
 public:
  explicit GzipOrPlain(const Path& path) : file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (!file_) reject(path.string(), ": cannot read this file");
    gzbuffer(file_.get(), 1 << 17);
  }

  size_t read(std::span<char> out) override {
    const size_t count = gzfread(out.data(), 1, out.size(), file_.get());
    int status = Z_OK;
    const char* message = gzerror(file_.get(), &status);
    if (status != Z_OK) reject(message, "; the file is truncated or damaged");  // it has the path
    position = gzoffset(file_.get());
    return count;
  }

 private:
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

class Zstd final : public TextStream::Source {
 public:
  explicit Zstd(const Path& path) : path_(path), file_(path) {
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, 31);  // as with `zstd --long=31`
  }

  size_t read(std::span<char> out) override {
    ZSTD_outBuffer output{out.data(), out.size(), 0};
    while (output.pos < output.size) {
      if (input_.pos == input_.size) {
        buffer_.resize(std::min<int64_t>(1 << 17, file_.size() - position));
        file_.read(std::exchange(position, position + std::ssize(buffer_)), buffer_);
        input_ = {buffer_.data(), buffer_.size(), 0};
      }
      if (input_.size == 0 && !within_frame_) break;
      const size_t before = output.pos;
      const size_t status = ZSTD_decompressStream(context_.get(), &output, &input_);
      if (ZSTD_isError(status) != 0) reject(path_.string(), ": ", ZSTD_getErrorName(status));
      within_frame_ = status != 0;
      if (input_.size == 0 && within_frame_ && output.pos == before) {
        reject(path_.string(), ": this zstd file is truncated");
      }
    }
    return output.pos;
  }

 private:
  Path path_;
  InputFile file_;
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
  std::string buffer_;
  ZSTD_inBuffer input_{};
  bool within_frame_ = false;
};

std::unique_ptr<TextStream::Source> open_source(const Path& path) {
  const MappedFile file(path);
  const std::string_view start = file.bytes();
  if (start.starts_with("\x28\xb5\x2f\xfd") || start.starts_with("\x50\x2a\x4d\x18")) {
    return std::make_unique<Zstd>(path);
  }
  return std::make_unique<GzipOrPlain>(path);
}

std::string read_head(TextStream::Source& source) {
  std::string head(8192, '\0');
  head.resize(source.read(head));
  return head;
}

// What text may be kept in that we do not read, or null.
const char* unreadable_kind(std::string_view head) {
  constexpr std::array<std::pair<std::string_view, const char*>, 9> kinds{
      {{"\xff\xfe", "UTF-16 or UTF-32"},
       {"\xfe\xff", "UTF-16"},
       {"\0\0\xfe\xff"sv, "UTF-32"},
       {"PAR1", "Parquet"},
       {"ARROW1", "Arrow"},
       {"PK\x03\x04", "a zip archive"},
       {"%PDF-", "a PDF"},
       {"BZh91AY&SY", "bzip2"},
       {"\xfd"
        "7zXZ",
        "xz"}}};
  for (const auto& [magic, name] : kinds) {
    if (head.starts_with(magic)) return name;
  }
  const auto is_zero = [&](size_t i) { return head[i] == '\0'; };
  if (head.size() >= 6 && is_zero(0) != is_zero(1) && is_zero(0) == is_zero(2) &&
      is_zero(1) == is_zero(3) && is_zero(0) == is_zero(4) && is_zero(1) == is_zero(5)) {
    return "UTF-16, it seems";
  }
  return nullptr;
}

}  // namespace

TextStream::TextStream(const Path& path, Zeros zeros)
    : source_(open_source(path)), head_(read_head(*source_)) {
  const char* kind = unreadable_kind(head_);
  if (!kind && zeros == Zeros::mean_binary && head_.find('\0') != std::string::npos)
    kind = "a binary file (it has zero bytes)";
  if (kind) {
    reject(path.string(), ": this is ", kind, "; expected UTF-8 text or JSON Lines, plain or ",
           "compressed with gzip or zstd");
  }
  head_ = std::string(without_bom(head_));
}

bool TextStream::is_unknown_binary(const Path& path) {
  const std::string head = read_head(*open_source(path));
  return !unreadable_kind(head) && head.find('\0') != std::string::npos;
}

bool TextStream::read(std::string& text, size_t count) {
  const size_t before = text.size();
  text += std::exchange(head_, {});
  const size_t filled = text.size();
  text.resize(filled + count);
  text.resize(filled + source_->read(std::span(text).subspan(filled)));
  return text.size() > before;
}

}  // namespace conclave
