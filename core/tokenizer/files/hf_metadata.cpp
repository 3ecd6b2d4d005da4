#include "core/tokenizer/files/hf_metadata.h"

#include "core/tokenizer/files/tokenizer_settings.h"
#include "core/tokenizer/unicode.h"
#include "core/util/python_json.h"

namespace conclave {
namespace {

using nlohmann::json;

constexpr const char* context_key = "max_position_embeddings";

bool is_deeper_than(const json& value, int levels) {
  const auto is_too_deep = [&](const json& inner) { return is_deeper_than(inner, levels - 1); };
  return value.is_structured() &&
         (levels == 0 || std::any_of(value.begin(), value.end(), is_too_deep));
}

// A word such as /home/me, ~/model or C:\model; not /think, nor a URL.
bool holds_a_path(const json& value) {
  if (value.is_structured()) return std::any_of(value.begin(), value.end(), holds_a_path);
  std::string text = value.is_string() ? value.get<std::string>() : "";
  std::ranges::replace_if(text, [](char c) { return c == '=' || c == '"' || c == '\''; }, ' ');
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if ((word[0] == '/' && word.rfind('/') > 1) || word.starts_with("~/") || word.find(":\\") == 1)
      return true;
  }
  return false;
}

}  // namespace

HfMetadata HfMetadata::of(const Tokenizer& tokenizer) {
  return with_json(tokenizer.hf_metadata(), tokenizer.source(), parse);
}

HfMetadata HfMetadata::parse(const json& fields) {
  return {fields.value("tokenizer", json::object_t()), fields.value("model", json::object_t()),
          fields.value("generation", json::object_t()), fields.value("is_placeholder", false),
          fields.value("source", json::object_t())};
}

std::string HfMetadata::dump() const {
  json fields{{"tokenizer", tokenizer}, {"model", model}, {"generation", generation}};
  if (is_placeholder) fields["is_placeholder"] = true;
  if (!source.empty()) fields["source"] = source;
  return fields.dump();
}

SharedTokenizer HfMetadata::attach_to(const Tokenizer& other) const {
  return std::make_shared<Tokenizer>(other.vocabulary(), other.json(), other.source(), dump());
}

void HfMetadata::read_model(const Path& folder) {
  const json config = read_text_model_settings(folder);
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", context_key}) {
    if (!config.value(key, json()).is_null()) model[key] = config[key];
  }
  for (const char* key : training_settings) {
    const json value = config.value(key, json());
    if (value.is_number() || value.is_boolean()) model[key] = value;
  }
  generation = read_public_settings(folder / "generation_config.json");
  generation.erase("_from_model_config");
}

int64_t HfMetadata::context_length() const {
  const std::vector<int32_t> length = token_ids(model, context_key);
  return length.empty() ? 0 : length[0];
}

std::vector<int32_t> HfMetadata::stop_tokens() const {
  const std::vector<int32_t> ids = token_ids(generation, "eos_token_id");
  return ids.empty() ? token_ids(model, "eos_token_id") : ids;
}

void expect_to_read_text(const Tokenizer& tokenizer) {
  if (!tokenizer.is_bytes() || !HfMetadata::of(tokenizer).is_placeholder) return;
  reject(tokenizer.source(), ": this model came with no tokenizer.json, so it cannot read text. ",
         "Put one beside its config.json, or name one in data.tokenizer. transformers makes one ",
         "with AutoTokenizer's save_pretrained, or for tiktoken with convert_tiktoken_to_fast");
}

// The values are copied into checkpoint manifests, so the limits here are below with_json_file's.
json read_settings_file(const Path& file) {
  constexpr int deepest = 32;
  constexpr int64_t largest = int64_t{32} << 20;
  if (!std::filesystem::exists(file)) return json::object();
  return with_json(
      without_bare_floats(read_file(file, largest)), file.string(), [&](const json& fields) {
        if (!fields.is_object()) reject(file.string(), ": expected a JSON object");
        if (is_deeper_than(fields, deepest))
          reject(file.string(), ": this JSON is nested more than ", deepest, " levels deep");
        return fields;
      });
}

json read_public_settings(const Path& file) {
  json kept = json::object();
  for (const json all = read_settings_file(file); const auto& [key, value] : all.items()) {
    const bool is_text = key == "chat_template" || key == "stop_strings" ||
                         key.ends_with("_token") || key.ends_with("_tokens") ||
                         key == "added_tokens_decoder";
    if (key.ends_with("name_or_path") || key == "transformers_version") continue;
    if (is_text || !holds_a_path(value)) kept[key] = value;
  }
  return kept;
}

std::vector<int32_t> token_ids(const json& fields, const char* key) {
  std::vector<int32_t> ids;
  // A loop over a single value visits that value.
  for (const json& id : fields.value(key, json())) {
    if (id.is_number_integer() && id >= 0 && id <= INT32_MAX) ids.push_back(id);
  }
  return ids;
}

int32_t find_token(const Vocabulary& vocabulary, const json& text) {
  if (!text.is_string()) return -1;
  const auto& name = text.get_ref<const std::string&>();
  if (name.empty()) return -1;
  const std::vector<std::string>& spellings = vocabulary.spellings();
  for (const AddedToken& added : vocabulary.added) {
    if (spellings[added.id] == name) return added.id;
  }
  const auto found = std::ranges::find(
      spellings, vocabulary.sentence_piece ? name : from_printable(name).value_or(name));
  return found == spellings.end() ? -1 : static_cast<int32_t>(found - spellings.begin());
}

std::string token_text(const Vocabulary& vocabulary, int32_t id) {
  if (vocabulary.sentence_piece) return vocabulary.sentence_piece->pieces[id];
  const bool is_added = std::ranges::count(vocabulary.added, id, &AddedToken::id) > 0;
  return is_added ? vocabulary.tokens[id] : to_printable(vocabulary.tokens[id]);
}

SharedTokenizer inherit(const SharedTokenizer& tokenizer, const Tokenizer& parent,
                        int64_t context_length) {
  const HfMetadata own = HfMetadata::of(*tokenizer);
  HfMetadata hf_metadata = HfMetadata::of(parent);
  hf_metadata.is_placeholder = own.is_placeholder;
  hf_metadata.tokenizer.update(own.tokenizer);
  hf_metadata.model.update(own.model);
  hf_metadata.generation.update(own.generation);
  if (context_length > hf_metadata.context_length())
    hf_metadata.model[context_key] = context_length;
  return hf_metadata.dump() == own.dump() ? tokenizer : hf_metadata.attach_to(*tokenizer);
}

}  // namespace conclave
