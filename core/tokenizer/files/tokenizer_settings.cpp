#include "core/tokenizer/files/tokenizer_settings.h"

#include <set>

#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/known_patterns.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// In the order in which transformers adds them.
constexpr std::array special_keys{"bos_token", "eos_token", "unk_token", "sep_token",
                                  "pad_token", "cls_token", "mask_token"};
constexpr std::array special_list_keys{"additional_special_tokens", "extra_special_tokens",
                                       "model_specific_special_tokens"};

// `token` is a string, or an object with the string in "content". Returns null if it has no text.
json text_of(const json& token) {
  const json text = token.is_object() ? token.value("content", json()) : token;
  return text.is_string() && !text.get_ref<const std::string&>().empty() ? text : json();
}

// Turns CRLF and CR into LF, as Python does when it reads a text file.
std::string read_template(const Path& file) {
  std::string text(without_bom(read_file(file, int64_t{1} << 20)));
  if (find_invalid_utf8(text) != std::string::npos) reject(file.string(), ": this is not UTF-8");
  std::string lines;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') lines += text[i] == '\r' ? '\n' : text[i];
  }
  return lines;
}

// A model that also takes images may keep its template only with its processor.
json read_processors_template(const Path& folder) {
  for (const char* name : {"chat_template.json", "processor_config.json"}) {
    json text = read_settings_file(folder / name).value("chat_template", json());
    if (!text.is_null()) return text;
  }
  return nullptr;
}

// The class is named by the tokenizer's settings or else by the model's. transformers overrules the
// former for Qwen3.5, whose files name Qwen2's.
const char* find_pattern_of_qwen(const Path& folder, const json& config) {
  json model;
  if (!fs::exists(folder / "tokenizer.json"))
    model = read_settings_file(folder / "config.json").value("model_type", json());
  const json named = config.value("tokenizer_class", json());
  const auto starts = [](const json& name, const char* start) {
    return name.is_string() && lower_case(name).starts_with(start);
  };
  if (starts(named, "qwen3_5") || starts(model, "qwen3_5")) return qwen3_5_pattern;
  return starts(named.is_null() ? model : named, "qwen") ? qwen_pattern : nullptr;
}

// Returns one template, a list of named templates, or null. Template files override `setting`.
json read_chat_template(const Path& folder, const json& setting) {
  std::map<std::string, std::string> templates;
  if (const Path file = folder / "chat_template.jinja"; fs::exists(file))
    templates["default"] = read_template(file);
  if (const Path others = folder / "additional_chat_templates"; fs::is_directory(others)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(others)) {
      const Path& file = entry.path();
      if (file.extension() == ".jinja" && !file.filename().string().starts_with('.') &&
          find_invalid_utf8(file.stem().string()) == std::string::npos) {
        templates[file.stem()] = read_template(file);
      }
    }
  }
  if (templates.empty()) return setting.is_null() ? read_processors_template(folder) : setting;
  if (templates.size() == 1 && templates.contains("default")) return templates["default"];
  json list;
  for (const auto& [name, text] : templates) list.push_back({{"name", name}, {"template", text}});
  return list;
}

// Tokenizer version 1 wrote no version field. So a folder without the field is version 1 if
// Conclave wrote it: it is prepared data, or a trained model that transformers has not saved since.
int64_t version_of(const Path& folder, const json& config) {
  if (config.contains("conclave")) return whole_number(config["conclave"].at("tokenizer_version"));
  if (fs::exists(folder / "conclave-dataset.json")) return 1;
  if (!config.contains("split_special_tokens") || config.contains("added_tokens_decoder"))
    return tokenizer_version;
  const json model = read_settings_file(folder / "config.json");
  const bool is_trained = model.value("conclave", json::object()).value("step", json(0)) != 0;
  return is_trained && !model.contains("transformers_version") ? 1 : tokenizer_version;
}

}  // namespace

json read_text_model_settings(const Path& folder) {
  json settings = read_settings_file(folder / "config.json");
  const json inner = settings.value("text_config", json());
  if (!inner.is_object()) return settings;
  for (const auto& [key, value] : inner.items()) {
    const bool has_own = key.ends_with("_token_id") && !settings.value(key, json()).is_null();
    if (!has_own && !value.is_null()) settings[key] = value;
  }
  return settings;
}

TokenizerSettings::TokenizerSettings(const Path& folder)
    : config(read_settings_file(folder / "tokenizer_config.json")),
      tokens(json::array()),
      hf_metadata(json::object()) {
  version = version_of(folder, config);
  pattern_of_qwen = find_pattern_of_qwen(folder, config);

  std::map<int64_t, json> by_id;
  const bool has_decoder = config.contains("added_tokens_decoder");
  if (has_decoder) {
    for (const auto& [id, token] : config["added_tokens_decoder"].items())
      by_id[with_json(id, folder / "tokenizer_config.json", whole_number<json>)] = token;
  } else {
    const json special_tokens = read_settings_file(folder / "special_tokens_map.json");
    config.update(special_tokens);
  }

  json named = json::array();
  const auto name = [&](const json& token) {
    const json text = text_of(token);
    if (text.is_null()) return text;
    named.push_back(token.is_object() ? token : json{{"content", text}});
    named.back()["special"] = true;
    return text;
  };
  for (const char* key : special_keys) {
    if (const json text = name(config.value(key, json())); !text.is_null()) hf_metadata[key] = text;
  }
  // A processor finds its tokens, such as image_token, by these names.
  for (const auto& [key, token] : config.items()) {
    if (!key.ends_with("_token") || std::ranges::count(special_keys, key) > 0) continue;
    if (const json text = name(token); !text.is_null())
      hf_metadata["extra_special_tokens"][key] = text;
  }
  for (const char* key : special_list_keys) {
    const json listed = config.value(key, json());
    for (const auto& [role, token] : listed.items()) {
      const json text = name(token);
      if (text.is_null()) continue;
      // Both versions of transformers accept a list in additional_special_tokens, and a map from
      // role to token in extra_special_tokens.
      if (listed.is_object()) {
        hf_metadata["extra_special_tokens"][role] = text;
      } else {
        hf_metadata["additional_special_tokens"].push_back(text);
      }
    }
  }
  if (!has_decoder) {
    std::set<json> special;
    for (const json& token : named) special.insert(token["content"]);
    const json older = read_settings_file(folder / "added_tokens.json");
    for (const auto& [text, id] : older.items())
      by_id[whole_number(id)] = {{"content", text}, {"special", special.contains(text)}};
  }
  for (const auto& [id, token] : by_id) tokens.push_back(token);

  end_of_text = hf_metadata.value("eos_token", json());
  hf_metadata.erase("eos_token");
  // Folders that Conclave wrote name an eos and pad token even if it is an ordinary token. It must
  // not become an added token.
  for (const json& token : named) {
    if (!config.contains("conclave") || token["content"] != end_of_text) tokens.push_back(token);
  }
  if (end_of_text.is_null()) {
    std::vector<int32_t> ids = token_ids(read_text_model_settings(folder), "eos_token_id");
    if (ids.empty())
      ids = token_ids(read_settings_file(folder / "generation_config.json"), "eos_token_id");
    if (!ids.empty()) end_of_text = ids[0];
  }

  config["chat_template"] = read_chat_template(folder, config.value("chat_template", json()));
  for (const char* key : {"chat_template", "model_max_length", "padding_side", "truncation_side"}) {
    if (!config.value(key, json()).is_null()) hf_metadata[key] = config[key];
  }
}

}  // namespace conclave
