#include "launch/hub.h"

#include "core/tokenizer/tokenizer_files.h"
#include "core/util/json.h"
#include "launch/download.h"
#include "launch/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value && *value != '\0' ? value : otherwise;
}

Path user_cache() { return variable("XDG_CACHE_HOME", variable("HOME", ".") + "/.cache"); }

// NAME or OWNER/NAME, and not a file that has been mistyped.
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
  const Path home = variable("HF_HOME", user_cache() / "huggingface");
  const Path repository = Path(variable("HF_HUB_CACHE", home / "hub")) / folder_name(name);
  if (!fs::exists(repository / "refs/main")) return {};
  std::string revision;
  std::istringstream(read_file(repository / "refs/main", 1000)) >> revision;
  const Path snapshot = repository / "snapshots" / revision;
  return holds_tokenizer(snapshot) ? std::optional(snapshot) : std::nullopt;
}

void fetch(const std::string& name, const Path& folder) {
  const std::string offline = lower_case(variable("HF_HUB_OFFLINE", "0"));
  if (offline != "0" && offline != "false") reject("HF_HUB_OFFLINE is set");
  log::info("fetching the tokenizer of " + name);
  const Draft draft(folder, "CONCLAVE_CACHE");
  fs::create_directory(draft.path());
  const auto get = [&](const char* file) {
    const auto body = download(concat(variable("HF_ENDPOINT", "https://huggingface.co"), "/", name,
                                      "/resolve/main/", file),
                               variable("HF_TOKEN"), largest_json_file);
    if (body) write_file(draft.path() / file, *body);
    return body.has_value();
  };
  if (!get("tokenizer.json") && !(get("vocab.json") && get("merges.txt")))
    reject("the Hub has no such tokenizer");
  get("tokenizer_config.json");
  load_tokenizer(draft.path());  // so that a proxy's error page is not kept
  if (!fs::exists(folder)) draft.publish();
}

}  // namespace

Path cache_folder() { return variable("CONCLAVE_CACHE", user_cache() / "conclave"); }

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
