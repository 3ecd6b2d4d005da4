#include "launch/data/hub.h"

#include <unistd.h>

#include "core/tokenizer/files/tokenizer_files.h"
#include "core/util/home.h"
#include "core/util/json.h"
#include "launch/data/download.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value && *value != '\0' ? value : otherwise;
}

Path path_variable(const char* name, const Path& otherwise) {
  return expand_home(variable(name, otherwise));
}

Path user_cache() { return path_variable("XDG_CACHE_HOME", variable("HOME", ".") + "/.cache"); }

// The HF_* environment variables are read as huggingface_hub reads them.

Path hugging_face_home() { return path_variable("HF_HOME", user_cache() / "huggingface"); }

bool is_true(const char* name) {
  const std::string value = lower_case(variable(name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::string first_word(std::string_view text) {
  std::string word;
  std::istringstream(std::string(without_bom(text))) >> word;
  return word;
}

std::string access_token() {
  if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string token = first_word(variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN")));
  const Path file = path_variable("HF_TOKEN_PATH", hugging_face_home() / "token");
  std::error_code ignored;  // a shared HF_HOME may hold a token that only its owner can read
  if (token.empty() && fs::is_regular_file(file, ignored) && access(file.c_str(), R_OK) == 0)
    token = first_word(read_file(file, 1 << 16));
  return token;
}

// Whether `name` has the form NAME or OWNER/NAME, and does not look like a mistyped file name.
bool is_hub_name(const std::string& name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("-_./").find(c) != std::string::npos;
  };
  return !name.empty() && std::isalnum(static_cast<unsigned char>(name[0])) &&
         std::ranges::all_of(name, allowed) && std::ranges::count(name, '/') <= 1 &&
         name.find("..") == std::string::npos && !name.ends_with('/') && !name.ends_with(".json") &&
         !name.ends_with(".txt");
}

std::string folder_name(std::string name) {
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return "models--" + name;
}

std::optional<Path> in_hugging_face_cache(const std::string& name) {
  const Path repository =
      path_variable("HF_HUB_CACHE", hugging_face_home() / "hub") / folder_name(name);
  if (!fs::exists(repository / "refs/main")) return {};
  const std::string revision = first_word(read_file(repository / "refs/main", 1000));
  const Path snapshot = repository / "snapshots" / revision;
  return holds_tokenizer(snapshot) ? std::optional(snapshot) : std::nullopt;
}

void fetch(const std::string& name, const Path& folder) {
  const char* offline =
      variable("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  if (is_true(offline)) reject(offline, " is set");
  const std::string token = access_token();
  log::info("fetching the tokenizer of " + name);
  const AtomicOutput draft(folder, "CONCLAVE_CACHE");
  fs::create_directory(draft.path());
  const auto get = [&](const char* file) {
    const auto body = download(concat(variable("HF_ENDPOINT", "https://huggingface.co"), "/", name,
                                      "/resolve/main/", file),
                               token, largest_json_file);
    if (body) write_file(draft.path() / file, *body);
    return body.has_value();
  };
  if (!get("tokenizer.json") && !(get("vocab.json") && get("merges.txt")))
    reject("the Hub has no such tokenizer");
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja"})
    get(file);
  load_tokenizer(draft.path());  // validates the files, so that a proxy's error page is not cached
  if (!fs::exists(folder)) draft.publish();
}

}  // namespace

Path cache_folder() { return path_variable("CONCLAVE_CACHE", user_cache() / "conclave"); }

SharedTokenizer find_tokenizer(const std::string& name, const std::string& key) {
  if (lower_case(name) == "bytes") return bytes_tokenizer();
  if (fs::exists(name)) return load_tokenizer(name);
  if (!is_hub_name(name)) reject(key, ": ", name, ": no such file or folder");
  const std::string full_name = lower_case(name) == "gpt2" ? "openai-community/gpt2" : name;
  for (const std::string& alias : {name, full_name}) {
    if (const auto snapshot = in_hugging_face_cache(alias)) return load_tokenizer(*snapshot);
  }
  const Path folder = cache_folder() / "tokenizers" / folder_name(full_name);
  try {
    if (!holds_tokenizer(folder)) fetch(full_name, folder);
  } catch (const InputError& error) {
    reject(key, ": ", name, " is not a file or folder, and could not be fetched (", error.what(),
           "). Download its tokenizer.json, or its vocab.json and merges.txt, and give that path");
  }
  return load_tokenizer(folder);
}

}  // namespace conclave
