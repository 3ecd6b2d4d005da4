#include "core/util/files.h"

#include <dirent.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>

#include "core/util/error.h"

namespace conclave {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

InputFile::InputFile(Path path) : path_(std::move(path)), file_(nullptr, std::fclose) {
  std::error_code error;
  size_ = static_cast<int64_t>(std::filesystem::file_size(path_, error));
  if (error == std::errc::not_supported) reject(path_.string(), ": this is not a regular file");
  if (error) reject(path_.string(), ": cannot read this file: ", error.message());
  file_.reset(std::fopen(path_.c_str(), "rbe"));
  if (!file_) reject(path_.string(), ": cannot read this file: ", last_error());
}

void InputFile::read(int64_t position, std::span<char> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor(), out.data(), out.size(), position);
    if (count < 0) reject(path_.string(), ": cannot read this file: ", last_error());
    if (count == 0) reject(path_.string(), ": this file is truncated: it ends at byte ", position);
    position += count;
    out = out.subspan(count);
  }
}

std::string read_file(const Path& path, int64_t most_bytes) {
  const InputFile file(path);
  if (file.size() > most_bytes) {
    reject(path.string(), ": this file has ", with_commas(file.size()), " bytes; the limit is ",
           with_commas(most_bytes));
  }
  std::string contents(file.size(), '\0');
  file.read(0, contents);
  return contents;
}

MappedFile::MappedFile(const Path& path) {
  const InputFile file(path);
  size_ = file.size();
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED) reject(path.string(), ": cannot map this file: ", last_error());
  mapping_ = {static_cast<char*>(address), [size = size_](char* start) { munmap(start, size); }};
}

void MappedFile::release_pages() const { madvise(mapping_.get(), size_, MADV_DONTNEED); }

OutputFile::OutputFile(Path path, Mode mode)
    : path_(std::move(path)),
      file_(std::fopen(path_.c_str(), std::array{"wbe", "abe", "r+be"}[static_cast<size_t>(mode)]),
            std::fclose) {
  check(file_ != nullptr);
}

void OutputFile::write(std::string_view bytes) {
  if (bytes.empty()) return;
  check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
  check(std::fflush(file_.get()) == 0);
}

void OutputFile::overwrite(int64_t position, std::string_view bytes) {
  check(pwrite(fileno(file_.get()), bytes.data(), bytes.size(), position) == std::ssize(bytes));
}

void OutputFile::sync() { check(fsync(fileno(file_.get())) == 0); }

void OutputFile::check(bool succeeded) const {
  if (!succeeded) fail("cannot write ", path_.string(), ": ", last_error());
}

void write_file(const Path& path, std::string_view contents) {
  const Path draft = path.string() + ".partial";
  OutputFile file(draft);
  file.write(contents);
  file.sync();
  std::filesystem::rename(draft, path);
}

Draft::Draft(const Path& target, const std::string& option) {
  namespace fs = std::filesystem;
  try {
    target_ = fs::weakly_canonical(fs::absolute(target));
    if (!target_.has_filename()) target_ = target_.parent_path();
    if (fs::exists(target_) && !fs::is_empty(target_)) {
      reject(option, ": ", target.string(), " exists already; remove it, or choose another name");
    }
    fs::create_directories(target_.parent_path());
  } catch (const fs::filesystem_error& error) {
    reject(option, ": cannot write to ", target.string(), ": ", error.code().message());
  }
  path_ = concat(target_.string(), ".", std::hex, std::random_device()(), ".partial");
}

Draft::~Draft() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void Draft::publish() const {
  std::error_code ignored;
  if (std::filesystem::is_empty(target_, ignored)) std::filesystem::remove(target_);
  std::filesystem::rename(path_, target_);
  sync_folder(target_.parent_path());
}

void sync_folder(const Path& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> handle(opendir(folder.c_str()), closedir);
  if (!handle || fsync(dirfd(handle.get())) != 0) {
    fail("cannot sync ", folder.string(), ": ", last_error());
  }
}

}  // namespace conclave
