#include "core/util/storage_error.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <regex>
#include <thread>
#include <utility>

namespace conclave {
namespace {

std::string describe(const char* verb, const std::filesystem::path& path, std::error_code code) {
  const std::regex draft_suffix(R"(\.[0-9a-f]{8}\.partial)");
  return concat("cannot ", verb, " ", std::regex_replace(path.string(), draft_suffix, ""), ": ",
                code.message());
}

}  // namespace

StorageError::StorageError(const std::filesystem::filesystem_error& error)
    : StorageError(error.path1().empty() ? error.what()
                                         : describe(error.path2().empty() ? "use" : "rename",
                                                    error.path1(), error.code()),
                   error.code()) {}

StorageError StorageError::about(const char* verb, const std::filesystem::path& path) const {
  StorageError other(describe(verb, path, code), code);
  other.was_retried = was_retried;
  return other;
}

bool is_bad_path(std::error_code code) {
  constexpr std::array causes{ENOENT, ENOTDIR, EISDIR, EEXIST, ENAMETOOLONG,
                              ELOOP,  EACCES,  EPERM,  EROFS};
  return std::ranges::count(causes, code.value()) > 0;
}

void fail_to(const char* verb, const std::filesystem::path& path, std::error_code code) {
  throw StorageError(describe(verb, path, code), code);
}

std::error_code last_error() { return {errno, std::generic_category()}; }

void with_retries(const std::function<void()>& action) {
  using namespace std::chrono_literals;
  for (auto wait = 100ms;; wait *= 3) {
    const auto give_up_or_wait = [&](StorageError error) {
      if (std::exchange(error.was_retried, true) || wait > 1s) throw std::move(error);
      std::this_thread::sleep_for(wait);
    };
    try {
      return action();
    } catch (const StorageError& error) {
      give_up_or_wait(error);
    } catch (const std::filesystem::filesystem_error& error) {
      give_up_or_wait(StorageError(error));
    }
  }
}

}  // namespace conclave
