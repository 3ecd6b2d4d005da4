#include "launch/run/provenance.h"

#include <yaml-cpp/yaml.h>

#include <set>
#include <utility>

#include "core/formats/hugging_face/wrapper.h"
#include "core/tokenizer/unicode.h"
#include "core/util/random.h"
#include "launch/hub/hub_name.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr int64_t largest_text_file = 1 << 20;

// Without the keys that describe the old files and not the model.
nlohmann::json lasting_keys(const Path& file, bool (*is_rewritten)(const std::string&)) {
  nlohmann::json kept = nlohmann::json::object();
  for (const nlohmann::json all = read_public_settings(file);
       const auto& [key, value] : all.items()) {
    if (key != "auto_map" && key != "conclave" && !is_rewritten(key)) kept[key] = value;
  }
  return kept;
}

bool is_rewritten_in_config(const std::string& key) {
  return key == "quantization_config" || key == "architectures" || key == "bos_token_id" ||
         key == "eos_token_id" || key == "pad_token_id";
}

// An export's tokenizer.json alone decides its ids.
bool is_rewritten_for_tokenizer(const std::string& key) {
  const std::set<std::string> of_ids{
      "added_tokens_decoder", "add_prefix_space", "backend",  "chat_template",
      "fix_mistral_regex",    "from_slow",        "is_local", "legacy",
      "local_files_only"};
  return of_ids.contains(key) || key.ends_with("_token") || key.ends_with("_tokens") ||
         key.ends_with("_file") || key.ends_with("_files");
}

// A card that does not start with YAML says nothing of a licence.
std::map<std::string, std::string> licence_fields(const Path& card) try {
  if (!fs::is_regular_file(card) || fs::file_size(card) > largest_text_file) return {};
  const std::string text(without_bom(read_file(card, largest_text_file)));
  if (!text.starts_with("---")) return {};
  const YAML::Node header = YAML::Load(text.substr(0, text.find("\n---")));
  std::map<std::string, std::string> fields;
  for (const char* key : {"license", "license_name", "license_link"}) {
    const YAML::Node value = header[key];
    if (!value || value.IsNull()) continue;
    const auto first = (value.IsSequence() ? value[0] : value).as<std::string>();
    if (find_invalid_utf8(first) == std::string::npos && !first.starts_with('/'))
      fields[key] = first;
  }
  return fields;
} catch (const YAML::Exception&) {
  return {};
}

bool is_licence(const std::string& name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(
      std::array{"license", "licence", "notice", "copying", "use_policy", "usage_policy"},
      [&](const char* start) { return lower.starts_with(start); });
}

// Or of a wrapper's processor.
bool is_tokenizer_file(const std::string& name) {
  const std::set<std::string> known{"added_tokens.json",
                                    "chat_template.jinja",
                                    "merges.txt",
                                    "special_tokens_map.json",
                                    "tekken.json",
                                    "vocab.json",
                                    "chat_template.json",
                                    "preprocessor_config.json",
                                    "processor_config.json",
                                    "video_preprocessor_config.json"};
  return known.contains(name) || name.ends_with(".model") || name.ends_with(".tiktoken");
}

// Hugging Face's cache has a model in models--OWNER--NAME/snapshots/COMMIT.
std::string name_in_cache(const Path& folder) {
  const Path snapshot = fs::weakly_canonical(folder / ".");
  const Path commit = snapshot.has_filename() ? snapshot : snapshot.parent_path();
  std::string name = commit.parent_path().parent_path().filename();
  const size_t second = name.find("--", 8);
  if (commit.parent_path().filename() != "snapshots" || !name.starts_with("models--") ||
      second == std::string::npos)
    return "";
  return concat(name.replace(second, 2, "/").substr(8), "@", commit.filename().string());
}

// The start of each tensor tells one model's from another's.
std::string sampled_digest(const WeightTensors& tensors) {
  if (tensors.empty()) return "";
  uint64_t digest = 0;
  for (const auto& [name, tensor] : tensors) {
    std::vector<float> start(std::min<int64_t>(256, StoredTensor{name, tensor.shape}.size()));
    tensor.read(0, start);
    digest = hash_text(hash_text(digest, name), encode_elements(start, ElementType::fp32));
  }
  return concat(std::hex, digest);
}

}  // namespace

Provenance with_licence_of(const Path& folder, Provenance source) {
  if (auto fields = licence_fields(folder / "README.md"); !fields.empty())
    source.card = std::move(fields);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!is_plain_name(name) || !is_licence(name) || !entry.is_regular_file() ||
        entry.file_size() > largest_text_file)
      continue;
    const std::string text = to_printable(read_file(entry, largest_text_file));
    const std::string earlier = std::exchange(source.licences[name], text);
    if (!earlier.empty() && earlier != text) source.licences[name + ".base"] = earlier;
  }
  return source;
}

Provenance read_provenance(const Path& folder, const std::string& pinned_name,
                           const HuggingFaceModel* model) {
  Provenance source{
      .location = to_printable(pinned_name.empty() ? fs::absolute(folder).string() : pinned_name),
      .config = lasting_keys(folder / "config.json", is_rewritten_in_config),
      .tokenizer_config =
          lasting_keys(folder / "tokenizer_config.json", is_rewritten_for_tokenizer)};
  if (const auto name = parse_hub_name(pinned_name.empty() ? name_in_cache(folder) : pinned_name);
      name && is_commit(name->revision)) {
    source.name = name->repository;
    source.commit = name->revision;
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (is_plain_name(name) && is_tokenizer_file(name) && entry.is_regular_file())
      source.files.push_back(name);
  }
  source = with_licence_of(folder, source);
  std::ranges::sort(source.files);
  nlohmann::json said;
  for (const nlohmann::json& fields : {text_settings(source.config), source.config})
    said = fields.value("dtype", fields.value("torch_dtype", said));
  if (said.is_string() && is_plain(format_named(said.get<std::string>()).type))
    source.dtype = format_named(said.get<std::string>()).name;
  if (!model) return source;
  const ElementFormat& stored = format_of(model->weights.type_of("token_embedding"));
  source.dtype = is_plain(stored.type) ? stored.name : "bf16";
  source.untrained_digest = sampled_digest(model->untrained);
  return source;
}

}  // namespace conclave
