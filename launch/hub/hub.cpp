#include "launch/hub/hub.h"

#include "core/tokenizer/files/tokenizer_files.h"
#include "launch/hub/advice.h"
#include "launch/hub/model_files.h"
#include "launch/hub/private_cache.h"
#include "launch/hub/snapshot.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr int most_tries = 4;

std::optional<Path> in_hugging_face_cache(const HubName& name) {
  const HubCache cache(name);
  const std::optional<std::string> commit = cache.commit_of(name.revision);
  if (!commit || !holds_tokenizer(cache.snapshot(*commit))) return {};
  with_advice(name, "", [&] {
    complete_snapshot(name, *commit, std::span(hub_settings_files).subspan(1), true);
  });
  return cache.snapshot(*commit);
}

void fetch(const HubName& name, const Path& folder) try {
  HubClient::expect_online();
  HubClient client(name, most_tries);
  log::info("fetching the tokenizer of " + name.repository);
  create_private_cache();
  const AtomicOutput draft(folder, "CONCLAVE_CACHE");
  fs::create_directory(draft.path());
  const auto get = [&](const char* file) {
    const auto body = client.read(name.revision, file);
    if (body) write_file(draft.path() / file, *body);
    return body.has_value();
  };
  if (!get("tokenizer.json") && !(get("vocab.json") && get("merges.txt")) && !get("tiktoken.model"))
    reject("the Hub has no such tokenizer");
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja"})
    get(file);
  load_tokenizer(draft.path());  // validates the files, so that a proxy's error page is not cached
  if (!fs::exists(folder)) draft.publish();
} catch (const HubRefusal& refusal) {
  if (refusal.status != 401 && refusal.status != 403) throw;
  reject(refusal.what(),
         ". If the name is right, the model is private or gated: accept its terms on the Hub, ",
         "and log in with `hf auth login` or set HF_TOKEN");
}

}  // namespace

Path cache_folder() { return path_variable("CONCLAVE_CACHE", user_cache_folder() / "conclave"); }

SharedTokenizer find_tokenizer(const std::string& name, const std::string& key) {
  if (lower_case(name) == "bytes") return bytes_tokenizer();
  if (fs::exists(name)) return load_tokenizer(name);
  const std::optional<HubName> given = parse_hub_name(name);
  if (!given || name.ends_with(".json") || name.ends_with(".txt"))
    reject(key, ": ", name, ": no such file or folder");
  HubName full = *given;
  if (lower_case(full.repository) == "gpt2") full.repository = "openai-community/gpt2";
  for (const HubName& alias : {*given, full}) {
    if (const auto snapshot = in_hugging_face_cache(alias)) return load_tokenizer(*snapshot);
  }
  const std::string suffix = full.revision == "main" ? "" : "@" + without_slashes(full.revision);
  const Path folder = cache_folder() / "tokenizers" / (full.folder() + suffix);
  try {
    if (!holds_tokenizer(folder)) fetch(full, folder);
  } catch (const InputError& error) {
    reject(key, ": ", name, " is not a file or folder, and could not be fetched (", error.what(),
           "). Download its tokenizer.json, or its vocab.json and merges.txt, and give that path");
  }
  return load_tokenizer(folder);
}

}  // namespace conclave
