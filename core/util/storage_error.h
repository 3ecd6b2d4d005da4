#pragma once

#include <filesystem>
#include <functional>
#include <system_error>

#include "core/util/error.h"

namespace conclave {

// A call to the file system failed, which says nothing of what a file holds. Exit status 1.
class StorageError : public std::runtime_error {
 public:
  StorageError(const std::string& message, std::error_code cause)
      : std::runtime_error(message), code(cause) {}
  explicit StorageError(const std::filesystem::filesystem_error& error);

  // The same failure, told of another path.
  [[nodiscard]] StorageError about(const char* verb, const std::filesystem::path& path) const;

  std::error_code code;
  bool was_retried = false;
};

// A path that is missing, forbidden or of the wrong kind.
class BadPath : public InputError {
 public:
  BadPath(const std::string& message, std::filesystem::path given, std::error_code cause)
      : InputError(message), path(std::move(given)), code(cause) {}

  std::filesystem::path path;
  std::error_code code;
};

// Whether the fault is in the path, and not in the storage.
bool is_bad_path(std::error_code code);

// Raises "cannot VERB PATH: CAUSE". A draft is called by the name that it is meant for.
[[noreturn]] void fail_to(const char* verb, const std::filesystem::path& path,
                          std::error_code code);

std::error_code last_error();

// Runs `action` up to four times within 1.3 seconds, for as long as the storage fails it, and then
// raises a StorageError. One that an inner call has given up on is not tried again.
void with_retries(const std::function<void()>& action);

}  // namespace conclave
