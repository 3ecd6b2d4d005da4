#include "launch/hub/hub_settings.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "core/util/home.h"

namespace conclave {
namespace {

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value && *value != '\0' ? value : otherwise;
}

bool is_true(const char* name) {
  const std::string value = lower_case(variable(name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

int64_t seconds_variable(const char* name, int64_t otherwise) {
  constexpr int64_t longest = 32'000;  // libcurl's limit is not much higher
  const std::string text = variable(name, "0");
  const char* end = text.data() + text.size();
  int64_t seconds = -1;
  if (std::from_chars(text.data(), end, seconds).ptr != end || seconds < 0)
    reject(name, ": expected a whole number of seconds, but got \"", text, "\"");
  return seconds == 0 ? otherwise : std::min(seconds, longest);
}

std::string first_word(std::string_view text) {
  std::string word;
  std::istringstream(std::string(without_bom(text))) >> word;
  return word;
}

Path hugging_face_home() { return path_variable("HF_HOME", user_cache_folder() / "huggingface"); }

}  // namespace

Path path_variable(const char* name, const Path& otherwise) {
  return expand_home(variable(name, otherwise));
}

Path user_cache_folder() {
  return path_variable("XDG_CACHE_HOME", variable("HOME", ".") + "/.cache");
}

Path hub_cache_folder() {
  return path_variable("HF_HUB_CACHE",
                       path_variable("HUGGINGFACE_HUB_CACHE", hugging_face_home() / "hub"));
}

std::string hub_endpoint() {
  const std::string endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
  return endpoint.substr(0, endpoint.find_last_not_of('/') + 1);
}

std::string hub_token() {
  if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string token = first_word(variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN")));
  const Path file = path_variable("HF_TOKEN_PATH", hugging_face_home() / "token");
  std::error_code ignored;  // a shared HF_HOME may hold a token that only its owner can read
  if (token.empty() && std::filesystem::is_regular_file(file, ignored) &&
      access(file.c_str(), R_OK) == 0) {
    token = first_word(read_file(file, 1 << 16));
  }
  return token;
}

std::string hub_offline_variable() {
  const char* name = variable("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  return is_true(name) ? name : "";
}

int64_t hub_lookup_timeout() { return seconds_variable("HF_HUB_ETAG_TIMEOUT", 10); }
int64_t hub_download_timeout() { return seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", 30); }

bool hub_shows_progress() { return !is_true("HF_HUB_DISABLE_PROGRESS_BARS"); }

}  // namespace conclave
