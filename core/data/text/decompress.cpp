#include "core/data/text/decompress.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>

#include "core/util/error.h"

namespace conclave {
namespace {

enum class Codec : std::uint8_t { none, gzip, zstd };

Codec codec_at(const InputFile& file, int64_t offset) {
  std::string magic(std::min<int64_t>(4, file.size() - offset), '\0');
  file.read(offset, magic);
  if (magic.starts_with("\x1f\x8b")) return Codec::gzip;
  const bool is_skippable = magic.ends_with("\x2a\x4d\x18") && (magic[0] & 0xf0) == 0x50;
  return magic == "\x28\xb5\x2f\xfd" || is_skippable ? Codec::zstd : Codec::none;
}

class Plain final : public ByteSource {
 public:
  explicit Plain(const Path& path) : ByteSource(path) {}
  size_t read(std::span<char> out) override { return read_stored(out); }
};

// Decodes a sequence of members (gzip members or zstd frames), skipping zero padding between them.
class Members : public ByteSource {
 public:
  size_t read(std::span<char> out) final {
    const size_t wanted = out.size();
    while (!out.empty()) {
      if (input_.empty()) input_ = {buffer_.data(), read_stored(buffer_)};
      const bool is_at_end = input_.empty();
      if (!is_within_member_) {
        if (is_at_end) break;
        input_.remove_prefix(std::min(input_.size(), input_.find_first_not_of('\0')));
        if (input_.empty()) continue;
        expect_member();
      }
      const size_t room = out.size();
      is_within_member_ = decode(input_, out);
      if (is_at_end && is_within_member_ && out.size() == room)
        reject(path_.string(), ": this ", name(), " file is truncated");
    }
    return wanted - out.size();
  }

 protected:
  Members(const Path& path, Codec codec) : ByteSource(path), path_(path), codec_(codec) {}

  // Advances `input` and `out` past the bytes used. Returns false once the member has ended.
  virtual bool decode(std::string_view& input, std::span<char>& out) = 0;

  [[noreturn]] void damaged(const char* cause) const {
    reject(path_.string(), ": this ", name(), " file is truncated or damaged: ", cause);
  }

 private:
  [[nodiscard]] const char* name() const { return codec_ == Codec::gzip ? "gzip" : "zstd"; }

  void expect_member() const {
    const int64_t offset = position_ - std::ssize(input_);
    if (codec_at(file_, offset) == codec_) return;
    reject(path_.string(), ": the bytes at offset ", offset, " follow ", name(),
           " data, but are not ", name(), "; the file is damaged, or something was appended to it");
  }

  Path path_;
  Codec codec_;
  std::string buffer_ = std::string(std::min<int64_t>(1 << 17, file_.size()), '\0');
  std::string_view input_;
  bool is_within_member_ = false;
};

class Gzip final : public Members {
 public:
  explicit Gzip(const Path& path) : Members(path, Codec::gzip) {
    constexpr int gzip_only = 16;
    if (inflateInit2(&stream_, gzip_only + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

 private:
  bool decode(std::string_view& input, std::span<char>& out) override {
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = out.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    input.remove_prefix(input.size() - stream_.avail_in);
    out = out.last(stream_.avail_out);
    if (status == Z_OK || status == Z_BUF_ERROR) return true;
    if (status != Z_STREAM_END) damaged(stream_.msg ? stream_.msg : zError(status));
    inflateReset(&stream_);
    return false;
  }

  z_stream stream_{};
};

class Zstd final : public Members {
 public:
  explicit Zstd(const Path& path) : Members(path, Codec::zstd) {
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, 31);  // as with `zstd --long=31`
  }

 private:
  bool decode(std::string_view& input, std::span<char>& out) override {
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer to{out.data(), out.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &to, &from);
    if (ZSTD_isError(status) != 0) damaged(ZSTD_getErrorName(status));
    input.remove_prefix(from.pos);
    out = out.subspan(to.pos);
    return status != 0;
  }

  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

std::unique_ptr<ByteSource> ByteSource::open(const Path& path) {
  const Codec codec = codec_at(InputFile(path), 0);
  if (codec == Codec::gzip) return std::make_unique<Gzip>(path);
  if (codec == Codec::zstd) return std::make_unique<Zstd>(path);
  return std::make_unique<Plain>(path);
}

size_t ByteSource::read_stored(std::span<char> out) {
  out = out.first(std::min(std::ssize(out), file_.size() - position_));
  file_.read(position_, out);
  position_ += std::ssize(out);
  return out.size();
}

}  // namespace conclave
