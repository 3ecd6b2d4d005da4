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

// A file read in pieces. Every failure names it, and is a BadPath, a StorageError once retries have
// not helped, or an InputError for reading past the end.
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

// A small file's contents. One of more than `most_bytes` is refused unread.
std::string read_file(const Path& path, int64_t most_bytes);

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  [[nodiscard]] std::string_view bytes() const { return {mapping_.get(), size_}; }

  // Takes the pages that have been read off this process's account. They stay readable.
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

  // Returns once the bytes are on the disk. It is never retried: after a failure the system may
  // have dropped them, and only writing the file anew is safe.
  void sync();

 private:
  Path path_;
  FileHandle file_;
};

// Replaces a file so that a reader, or a crash, finds either the old contents or the new.
void write_file(const Path& path, std::string_view contents);

// Makes the creations and renamings within a folder durable, where the file system can.
void sync_folder(const Path& folder);

// Runs `action`, which gets ready to write to the user's `path`, with retries. A failure names
// `option` and that path, and is an InputError if the path is at fault.
void with_output_path(const Path& path, const std::string& option,
                      const std::function<void()>& action);

// Refuses, ahead of the work, a path that write_file could not write to.
void check_writable(const Path& path, const std::string& option);

// Files or folders that are removed, in order, when this is destroyed.
class Scratch {
 public:
  explicit Scratch(std::vector<Path> paths);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[nodiscard]] const Path& path() const { return paths_[0]; }
  void rename_to(const Path& target) const;

  // For a process that a signal is about to end. Any later use of a Scratch waits for ever.
  static void remove_all_before_death();

 private:
  std::vector<Path> paths_;
};

// A file or folder that appears under its name only once it is whole. It is built beside that
// name, and removed if it is never published.
class Draft {
 public:
  // Refuses a target that holds anything already, or cannot be written; `option` names it then.
  // Removes the drafts that dead writers have left in the same folder.
  Draft(const Path& target, const std::string& option);

  [[nodiscard]] const Path& path() const { return scratch_->path(); }
  void publish() const;

 private:
  Path target_;
  FileHandle lock_{nullptr, std::fclose};
  std::optional<Scratch> scratch_;
};

}  // namespace conclave
