#pragma once

#include <filesystem>
#include <functional>
#include <system_error>

#include "core/util/error.h"

namespace conclave {

// A file system call failed. This does not imply that the file is damaged. The exit status is 1.
class StorageError : public std::runtime_error {
 public:
  StorageError(const std::string& message, std::error_code cause)
      : std::runtime_error(message), code(cause) {}
  explicit StorageError(const std::filesystem::filesystem_error& error);

  // A copy of this error whose message is "cannot VERB PATH: CAUSE" for another verb and path.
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

// Whether the error is caused by the path (see BadPath), and not by failing storage.
bool is_bad_path(std::error_code code);

// Throws the StorageError "cannot VERB PATH: CAUSE". A AtomicOutput's path is shown as its
// target's.
[[noreturn]] void fail_to(const char* verb, const std::filesystem::path& path,
                          std::error_code code);

std::error_code last_error();

// Runs `action`, and retries it on a StorageError or filesystem_error: four tries, with 1.3 seconds
// of waiting in all. Then throws a StorageError. An error from a nested with_retries is not
// retried.
void with_retries(const std::function<void()>& action);

}  // namespace conclave
