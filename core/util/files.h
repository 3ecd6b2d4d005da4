#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace conclave {

using Path = std::filesystem::path;

using FileHandle = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// A file read in pieces. Every failure is an InputError that names it.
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

// A file being written. Every failure, a full disk included, is an error that names it.
class OutputFile {
 public:
  enum class Mode : std::uint8_t { replace, append, update };
  explicit OutputFile(Path path, Mode mode = Mode::replace);
  void write(std::string_view bytes);
  void overwrite(int64_t position, std::string_view bytes);
  void sync();  // returns once the bytes are on the disk

 private:
  void check(bool succeeded) const;

  Path path_;
  FileHandle file_;
};

// Replaces a file so that a reader, or a crash, finds either the old contents or the new.
void write_file(const Path& path, std::string_view contents);

// Makes the creations and renamings within a folder durable.
void sync_folder(const Path& folder);

// A file or folder that appears under its name only once it is whole. It is built beside that
// name, and removed if it is never published.
class Draft {
 public:
  // Refuses a target that holds anything already. `option` names it in that message.
  Draft(const Path& target, const std::string& option);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  [[nodiscard]] const Path& path() const { return path_; }
  void publish() const;

 private:
  Path target_;
  Path path_;
};

}  // namespace conclave
