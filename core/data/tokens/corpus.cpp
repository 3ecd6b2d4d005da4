#include "core/data/tokens/corpus.h"

#include <algorithm>

#include "core/util/random.h"

namespace conclave {

Corpus::Corpus(const std::vector<Path>& token_files, TokenType headerless) {
  for (const Path& path : token_files) {
    const auto file = std::make_shared<const TokenFile>(path, headerless);
    add(file, 0, file->size());
  }
}

void Corpus::add(std::shared_ptr<const TokenFile> file, int64_t offset, int64_t count) {
  if (count > 0) parts_.push_back({std::move(file), offset, size(), size() + count});
}

Corpus Corpus::slice(int64_t begin, int64_t end) const {
  Corpus result;
  for (const Part& part : parts_) {
    const int64_t first = std::max(begin, part.begin);
    result.add(part.file, part.offset + first - part.begin, std::min(end, part.end) - first);
  }
  return result;
}

void Corpus::append(const Corpus& other) {
  for (const Part& part : other.parts_) add(part.file, part.offset, part.end - part.begin);
}

std::vector<const TokenFile*> Corpus::files() const {
  std::vector<const TokenFile*> files;
  files.reserve(parts_.size());
  for (const Part& part : parts_) files.push_back(part.file.get());
  return files;
}

void Corpus::read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const {
  for (auto part = std::ranges::upper_bound(parts_, start, {}, &Part::end); !out.empty(); ++part) {
    const int64_t count = std::min(std::ssize(out), part->end - start);
    part->file->read(part->offset + start - part->begin, out.first(count), vocab_size);
    out = out.subspan(count);
    start += count;
  }
}

void Corpus::check_ids(int64_t vocab_size) const {
  constexpr int64_t most_checked = int64_t{1} << 26;
  std::vector<int32_t> buffer(1 << 18);
  const Corpus checked = slice(0, most_checked);
  for (const Part& part : checked.parts_) {
    for (int64_t start = part.begin; start < part.end; start += std::ssize(buffer)) {
      read(start, std::span(buffer).first(std::min(std::ssize(buffer), part.end - start)),
           vocab_size);
      part.file->release_pages();
    }
  }
}

uint64_t Corpus::sampled_checksum() const {
  constexpr int64_t pieces = 256;
  std::vector<int32_t> piece(std::min<int64_t>(ceil_div(size(), pieces), 1 << 14));
  uint64_t checksum = 0;
  for (int64_t i = 0; i < pieces; ++i) {
    read((size() - std::ssize(piece)) * i / (pieces - 1), piece, INT32_MAX);
    for (const int32_t token : piece) checksum = random_bits(checksum, token);
  }
  for (const Part& part : parts_) part.file->release_pages();
  return checksum;
}

}  // namespace conclave
