#include "core/util/files.h"

#include <dirent.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace conclave {

InputFile::InputFile(Path path) : path_(std::move(path)), file_(nullptr, std::fclose) {
  with_retries([&] {
    std::error_code error;
    size_ = static_cast<int64_t>(std::filesystem::file_size(path_, error));
    if (error == std::errc::not_supported) reject(path_.string(), ": this is not a regular file");
    if (!error) file_.reset(std::fopen(path_.c_str(), "rbe"));
    if (file_) return;
    if (!error) error = last_error();
    if (!is_bad_path(error)) fail_to("read", path_, error);
    throw BadPath(concat(path_.string(), ": cannot read this file: ", error.message()), path_,
                  error);
  });
}

void InputFile::read(int64_t position, std::span<char> out) const {
  while (!out.empty()) {
    ssize_t count = 0;
    with_retries([&] {
      count = pread(descriptor(), out.data(), out.size(), position);
      if (count < 0) fail_to("read", path_, last_error());
    });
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
  void* address = nullptr;
  with_retries([&] {
    address = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
    if (address == MAP_FAILED) fail_to("map", path, last_error());
  });
  mapping_ = {static_cast<char*>(address), [size = size_](char* start) { munmap(start, size); }};
}

void MappedFile::release_pages() const { madvise(mapping_.get(), size_, MADV_DONTNEED); }

OutputFile::OutputFile(Path path, Mode mode) : path_(std::move(path)), file_(nullptr, std::fclose) {
  const char* flags = std::array{"wbe", "abe", "r+be"}[static_cast<size_t>(mode)];
  with_retries([&] {
    file_.reset(std::fopen(path_.c_str(), flags));
    if (!file_) fail_to("write", path_, last_error());
  });
}

// Unbuffered, so that after a failure it is known how much has been written.
void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    with_retries([&] {
      const ssize_t count = ::write(fileno(file_.get()), bytes.data(), bytes.size());
      if (count < 0) fail_to("write", path_, last_error());
      bytes.remove_prefix(count);
    });
  }
}

void OutputFile::overwrite(int64_t position, std::string_view bytes) {
  while (!bytes.empty()) {
    with_retries([&] {
      const ssize_t count = pwrite(fileno(file_.get()), bytes.data(), bytes.size(), position);
      if (count < 0) fail_to("write", path_, last_error());
      position += count;
      bytes.remove_prefix(count);
    });
  }
}

void OutputFile::sync() {
  if (fsync(fileno(file_.get())) != 0) fail_to("write", path_, last_error());
}

void write_file(const Path& path, std::string_view contents) {
  const TempPaths draft({path.string() + ".partial"});
  with_retries([&] {
    try {
      OutputFile file(draft.path());
      file.write(contents);
      file.sync();
    } catch (const StorageError& error) {
      throw error.about("write", path);
    }
    draft.rename_to(path);
  });
}

void sync_folder(const Path& folder) {
  with_retries([&] {
    const std::unique_ptr<DIR, int (*)(DIR*)> handle(opendir(folder.c_str()), closedir);
    if (handle && (fsync(dirfd(handle.get())) == 0 || errno == EINVAL || errno == ENOTSUP)) return;
    fail_to("sync", folder, last_error());
  });
}

void with_output_path(const Path& path, const std::string& option,
                      const std::function<void()>& action) {
  try {
    with_retries(action);
  } catch (const StorageError& error) {
    const std::string message =
        concat(option, ": cannot write to ", path.string(), ": ", error.code.message());
    if (is_bad_path(error.code)) throw BadPath(message, path, error.code);
    throw StorageError(message, error.code);
  }
}

void check_writable(const Path& path, const std::string& option) {
  with_output_path(path, option, [&] {
    if (std::filesystem::exists(path) && !std::filesystem::is_regular_file(path))
      reject(option, ": cannot write to ", path.string(), ": this is not a regular file");
    const TempPaths draft({path.string() + ".partial"});
    OutputFile(draft.path()).write("\n");
  });
}

}  // namespace conclave
