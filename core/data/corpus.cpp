#include "core/data/corpus.h"

#include <algorithm>

#include "core/util/error.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr int64_t most_ids_checked = int64_t{1} << 27;

std::vector<Path> files_below(const Path& folder) try {
  std::vector<Path> files;
  const auto options = fs::directory_options::follow_directory_symlink;
  for (auto entry = fs::recursive_directory_iterator(folder, options); entry != fs::end(entry);
       ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
} catch (const fs::filesystem_error& error) {
  reject(folder.string(), ": cannot list this folder: ", error.code().message());
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, const std::string& key) {
  const auto contents = std::make_shared<Contents>();
  const auto add = [&](const Path& file) {
    contents->starts.push_back(end_);
    end_ += contents->files.emplace_back(file).size();
  };
  for (const std::string& path : paths) {
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (error) reject(key, ": ", path, ": ", error.message());
    const int64_t before = end_;
    if (fs::is_directory(status)) {
      for (const Path& file : files_below(path)) {
        const bool binary = TokenFile::kind_of(file) == TokenFile::Kind::other;
        binary ? contents->skipped.push_back(file) : add(file);
      }
    } else {
      add(path);
    }
    if (end_ == before) reject(key, ": ", path, " is empty: it holds no text and no tokens");
  }
  contents_ = contents;
}

Corpus Corpus::slice(int64_t begin, int64_t end) const {
  Corpus part = *this;
  part.begin_ = begin_ + begin;
  part.end_ = begin_ + end;
  return part;
}

bool Corpus::has_text() const { return std::ranges::any_of(contents_->files, &TokenFile::is_text); }

bool Corpus::has_token_files() const {
  return !std::ranges::all_of(contents_->files, &TokenFile::is_text);
}

void Corpus::read(int64_t start, std::span<int32_t> out, int64_t vocab_size) const {
  const std::vector<int64_t>& starts = contents_->starts;
  int64_t position = begin_ + start;
  for (auto file = std::ranges::upper_bound(starts, position) - starts.begin() - 1; !out.empty();
       ++file) {
    const int64_t offset = position - starts[file];
    const int64_t count = std::min(std::ssize(out), contents_->files[file].size() - offset);
    contents_->files[file].read(offset, out.first(count), vocab_size);
    out = out.subspan(count);
    position += count;
  }
}

void Corpus::check_ids(int64_t vocab_size) const {
  std::vector<int32_t> buffer(1 << 16);
  const int64_t end = std::min(size(), most_ids_checked);
  for (int64_t start = 0; start < end; start += std::ssize(buffer)) {
    read(start, std::span(buffer).first(std::min(std::ssize(buffer), end - start)), vocab_size);
  }
}

}  // namespace conclave
