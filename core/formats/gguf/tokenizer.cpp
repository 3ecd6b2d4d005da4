#include "core/formats/gguf/metadata.h"
#include "core/tokenizer/encoder.h"
#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

using nlohmann::json;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  reject("GGUF cannot hold this model: ", parts..., ". Use --format hf");
}

// The first token whose text is encoded differently with and without ignore_merges, or -1.
int32_t first_token_needing_ignore_merges(const Tokenizer& tokenizer) {
  const auto encoder = [&](bool ignore_merges) {
    Vocabulary vocabulary = tokenizer.vocabulary();
    vocabulary.ignore_merges = ignore_merges;
    return Encoder(std::make_shared<Tokenizer>(std::move(vocabulary), "", tokenizer.source()));
  };
  Encoder ignoring = encoder(true);
  Encoder merging = encoder(false);
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    const std::string& text = tokenizer.vocabulary().tokens[id];
    if (find_invalid_utf8(text) != std::string::npos) continue;
    std::vector<int32_t> whole;
    std::vector<int32_t> merged;
    ignoring.encode_part(text, whole);
    merging.encode_part(text, merged);
    if (whole != merged) return id;
  }
  return -1;
}

// llama.cpp identifies pre-tokenizers by name. A name implies the split patterns and ignore_merges.
std::string pre_tokenizer_name(const Tokenizer& tokenizer) {
  struct Known {
    const char* name;
    std::vector<std::string> patterns;
    bool ignores_merges;
  };
  std::string llama3_pattern = qwen_pattern;
  llama3_pattern.insert(llama3_pattern.find("| ?"), "{1,3}");
  std::vector<Known> names{{"gpt-2", {gpt2_pattern}, false},
                           {"smollm", {"\\p{N}", gpt2_pattern}, false},
                           {"qwen2", {qwen_pattern}, false},
                           {"llama-bpe", {llama3_pattern}, true},
                           {"dbrx", {llama3_pattern}, false}};
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  std::erase_if(names, [&](const Known& known) { return known.patterns != vocabulary.patterns; });
  for (const Known& known : names) {
    if (known.ignores_merges == vocabulary.ignore_merges) return known.name;
  }
  if (names.empty() && !vocabulary.merges.empty())
    refuse("llama.cpp does not know the split pattern of its data.tokenizer");
  if (const int32_t id =
          vocabulary.ignore_merges ? first_token_needing_ignore_merges(tokenizer) : -1;
      id >= 0) {
    refuse("its data.tokenizer needs ignore_merges for the token \"", token_text(vocabulary, id),
           "\", and llama.cpp has that setting only with other split patterns");
  }
  // Without merges the pattern makes no difference.
  return names.empty() ? "gpt-2" : names[0].name;
}

void describe_vocabulary(const Tokenizer& tokenizer, int64_t vocab_size, GgufMetadata& metadata) {
  enum TokenType : std::uint8_t { normal = 1, control = 3, user_defined = 4, unused = 5 };
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (int64_t id = 0; id < vocab_size; ++id) {
    const bool used = id < tokenizer.size() && !vocabulary.tokens[id].empty();
    tokens.push_back(used ? to_printable(vocabulary.tokens[id]) : concat("[PAD", id, "]"));
    types.push_back(used ? normal : unused);
  }
  std::vector<std::string> merges;
  merges.reserve(vocabulary.merges.size());
  for (const auto& [left, right] : vocabulary.merges)
    merges.push_back(tokens[left] + " " + tokens[right]);
  for (const AddedToken& added : vocabulary.added) {
    tokens[added.id] = vocabulary.tokens[added.id];
    types[added.id] = added.is_special ? control : user_defined;
  }
  metadata.text("tokenizer.ggml.model", "gpt2");
  metadata.text("tokenizer.ggml.pre", pre_tokenizer_name(tokenizer));
  metadata.list("tokenizer.ggml.tokens", GgufValue::text, tokens);
  metadata.list("tokenizer.ggml.token_type", GgufValue::i32, types);
  metadata.list("tokenizer.ggml.merges", GgufValue::text, merges);
}

std::vector<std::string> describe_special_tokens(const ExportedModel& exported,
                                                 GgufMetadata& metadata) {
  const Vocabulary& vocabulary = exported.tokenizer.vocabulary();
  std::vector<int32_t> stops = exported.stop_tokens();
  // Put end-of-text first: the first stop token becomes eos_token, which chat templates use.
  std::ranges::stable_partition(stops, [&](int32_t id) { return id == vocabulary.end_of_text; });
  if (vocabulary.before.size() > 1 ||
      (!vocabulary.after.empty() && vocabulary.after != std::vector{stops[0]})) {
    refuse("llama.cpp can put only one token before a text and end-of-text after it, and the ",
           "post_processor of its data.tokenizer adds others");
  }
  // llama.cpp has one id for each special token (bos, pad). Prefer the id in the tokenizer's config
  // to the model's, since the tokenizer decides which ids a text gets.
  const json named = HfMetadata::of(exported.tokenizer).tokenizer;
  const auto token_for = [&](const std::string& role) {
    const int32_t id = find_token(vocabulary, named.value(role + "_token", json()));
    return id >= 0 ? id : exported.special_token(role);
  };
  metadata.whole("tokenizer.ggml.bos_token_id",
                 vocabulary.before.empty() ? token_for("bos") : vocabulary.before[0]);
  metadata.whole("tokenizer.ggml.padding_token_id", token_for("pad"));
  if (vocabulary.unknown >= 0)
    metadata.whole("tokenizer.ggml.unknown_token_id", vocabulary.unknown);
  metadata.flag("tokenizer.ggml.add_bos_token", !vocabulary.before.empty());
  metadata.flag("tokenizer.ggml.add_eos_token", !vocabulary.after.empty());
  constexpr std::array stop_roles{"eos", "eot", "eom"};
  for (size_t i = 0; i < std::min(stops.size(), stop_roles.size()); ++i)
    metadata.whole(concat("tokenizer.ggml.", stop_roles[i], "_token_id"), stops[i]);

  std::vector<std::string> warnings;
  if (stops.size() > stop_roles.size()) {
    warnings.push_back(
        concat("GGUF holds only three of eos_token_id, so llama.cpp may not stop at ",
               json(std::vector(stops.begin() + stop_roles.size(), stops.end()))));
  }
  if (!vocabulary.after.empty()) {
    warnings.emplace_back(
        "the tokenizer's post_processor puts end-of-text after a prompt. To generate with "
        "llama.cpp, give it --override-kv tokenizer.ggml.add_eos_token=bool:false");
  }
  return warnings;
}

// `templates` is a single template, or a list of {name, template} objects.
void describe_chat_templates(const json& templates, GgufMetadata& metadata) {
  std::map<std::string, std::string> by_name;
  for (const json& entry : templates) {
    if (entry.is_string()) by_name["default"] = entry;
    if (entry.contains("name") && entry.contains("template") && entry["name"].is_string() &&
        entry["template"].is_string()) {
      by_name[entry["name"]] = entry["template"];
    }
  }
  std::vector<std::string> others;
  for (const auto& [name, text] : by_name) {
    if (name != "default") others.push_back(name);
    metadata.text("tokenizer.chat_template" + (name == "default" ? "" : "." + name), text);
  }
  if (!others.empty()) metadata.list("tokenizer.chat_templates", GgufValue::text, others);
}

void describe_sampling(const json& generation, GgufMetadata& metadata) {
  for (const auto& [theirs, key] : {std::pair{"temperature", "temp"},
                                    {"top_p", "top_p"},
                                    {"min_p", "min_p"},
                                    {"repetition_penalty", "penalty_repeat"}}) {
    if (const json value = generation.value(theirs, json()); value.is_number())
      metadata.real(concat("general.sampling.", key), value);
  }
  if (const std::vector<int32_t> top_k = token_ids(generation, "top_k"); !top_k.empty())
    metadata.integer("general.sampling.top_k", top_k[0]);
}

}  // namespace

std::vector<std::string> describe_tokenizer(const ExportedModel& exported, GgufMetadata& metadata) {
  describe_vocabulary(exported.tokenizer, exported.config.model.vocab_size, metadata);
  const HfMetadata hf_metadata = HfMetadata::of(exported.tokenizer);
  describe_chat_templates(hf_metadata.tokenizer.value("chat_template", json()), metadata);
  describe_sampling(hf_metadata.generation, metadata);
  return describe_special_tokens(exported, metadata);
}

}  // namespace conclave
