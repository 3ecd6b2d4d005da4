#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/util/storage_error.h"

namespace conclave {

using Path = std::filesystem::path;

using FileHandle = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// A file opened for random-access reads. Every error names the file. It is a BadPath, a
// StorageError after retries have failed, or an InputError for reading past the end.
class InputFile {
 public:
  explicit InputFile(Path path);
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int descriptor() const { return fileno(file_.get()); }
  void read(int64_t position, std::span<char> out) const;

 private:
  Path path_;
  int64_t size_ = 0;
  FileHandle file_;
};

// Reads a whole file. A file larger than `most_bytes` is an InputError, and is not read.
std::string read_file(const Path& path, int64_t most_bytes);

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  [[nodiscard]] std::string_view bytes() const { return {mapping_.get(), size_}; }

  // Drops the mapped pages from this process's resident memory. They can still be read.
  void release_pages() const;

 private:
  std::shared_ptr<char> mapping_;
  size_t size_ = 0;
};

// A file being written. Every failure, a full disk included, is a StorageError that names it.
class OutputFile {
 public:
  enum class Mode : std::uint8_t { replace, append, update };
  explicit OutputFile(Path path, Mode mode = Mode::replace);
  void write(std::string_view bytes);
  void overwrite(int64_t position, std::string_view bytes);

  // Calls fsync. It is never retried: after a failure the OS may have dropped the unwritten data,
  // so the only safe recovery is to write the file again.
  void sync();

 private:
  Path path_;
  FileHandle file_;
};

// Replaces a file atomically: even after a crash, a reader finds the old contents or the new.
void write_file(const Path& path, std::string_view contents);

// Calls fsync on a folder, where that is supported, so that new and renamed entries are durable.
void sync_folder(const Path& folder);

// Runs `action`, which prepares the user's output `path`, with retries. An error names `option` and
// `path`. It is an InputError if the path is bad, and a StorageError otherwise.
void with_output_path(const Path& path, const std::string& option,
                      const std::function<void()>& action);

// Throws if write_file could not write to `path`, so that a command can fail before its work.
void check_writable(const Path& path, const std::string& option);

// Temporary files or folders, which the destructor removes in order.
class TempPaths {
 public:
  explicit TempPaths(std::vector<Path> paths);
  ~TempPaths();
  TempPaths(const TempPaths&) = delete;
  TempPaths& operator=(const TempPaths&) = delete;

  [[nodiscard]] const Path& path() const { return paths_[0]; }
  void rename_to(const Path& target) const;

  // Removes every TempPaths's paths before a signal ends the process. Any later use of a TempPaths
  // blocks forever.
  static void remove_all_on_signal();

 private:
  std::vector<Path> paths_;
};

// A file or folder that is created atomically. It is written at path(), beside the target, and
// publish() renames it to the target. The destructor removes an unpublished draft.
class AtomicOutput {
 public:
  // Throws an error that names `option` if the target is not empty or cannot be written. Also
  // removes drafts that dead processes have left in the same folder.
  AtomicOutput(const Path& target, const std::string& option);

  [[nodiscard]] const Path& path() const { return scratch_->path(); }
  void publish() const;

 private:
  Path target_;
  FileHandle lock_{nullptr, std::fclose};
  std::optional<TempPaths> scratch_;
};

}  // namespace conclave
