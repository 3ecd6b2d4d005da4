#include "core/tokenizer/files/tokenizer_files.h"

#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/files/tiktoken_file.h"
#include "core/tokenizer/files/tokenizer_json.h"
#include "core/tokenizer/files/tokenizer_settings.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

std::string json_from_gpt2_files(const Path& vocab_file) {
  const Path merges_file = vocab_file.parent_path() / "merges.txt";
  const std::string text = read_file(merges_file, largest_json_file);
  if (find_invalid_utf8(text) != std::string::npos)
    reject(merges_file.string(), ": this is not UTF-8");
  json merges = json::array();
  std::istringstream lines{std::string(without_bom(text))};
  for (std::string line; std::getline(lines, line);) {
    line.erase(line.find_last_not_of(" \t\r") + 1);
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
  }
  return with_json_file(vocab_file,
                        [&](const json& ids) { return tokenizer_json(ids, merges, true).dump(); });
}

// `wanted` is a token's text or an id. If it is null, the usual end-of-text names are tried, and a
// special token is preferred to an ordinary one.
int32_t find_end_of_text(const Vocabulary& vocabulary, const json& wanted,
                         const std::string& source) {
  if (wanted.is_number())
    return static_cast<int32_t>(std::min<int64_t>(wanted.get<int64_t>(), INT32_MAX));
  const json names =
      wanted.is_null() ? json{"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"} : wanted;
  for (const bool needs_special : {true, false}) {
    for (const json& name : names) {
      const int32_t id = find_token(vocabulary, name);
      const auto added = std::ranges::find(vocabulary.added, id, &AddedToken::id);
      const bool is_special = added != vocabulary.added.end() && added->is_special;
      if (id >= 0 && (is_special || !needs_special)) return id;
    }
  }
  reject(source, ": found no end-of-text token such as ", names.front().get<std::string>(),
         ". Name one as eos_token in a tokenizer_config.json beside it");
}

// Changes `file`, which defines `given`, in place, and returns whether it did.
using Amendment = std::function<bool(json& file, const Vocabulary& given)>;

// Parses the tokenizer.json in `text`. Also rewrites `text` to match how the tokenizer will behave,
// so that this file alone gives the same ids.
Vocabulary read_vocabulary(std::string& text, const std::string& source, int64_t version,
                           const Amendment& amend) {
  if (version > tokenizer_version)
    reject(source, ": this tokenizer has format version ", version, "; use a newer Conclave");
  return with_json(text, source, [&](const json& given) {
    const json processor = given.value("post_processor", json());
    std::optional<json> amended;
    if (version == 1 && !processor.is_null() && processor.value("type", json()) != "ByteLevel") {
      amended = given;
      (*amended)["post_processor"] = nullptr;
    }
    Vocabulary vocabulary = parse_vocabulary(amended ? *amended : given, source);
    const bool may_amend = version > 1 && amend;
    if (json file = may_amend ? given : json(); may_amend && amend(file, vocabulary)) {
      const uint64_t earlier = vocabulary.fingerprint();
      vocabulary = parse_vocabulary(file, source);
      if (vocabulary.fingerprint() != earlier) vocabulary.earlier_fingerprint = earlier;
      amended = std::move(file);
    }
    vocabulary.version = version;
    if (amended) text = amended->dump();
    return vocabulary;
  });
}

// Adds to `file` what the tokenizer's class does in transformers. Only a vocab.json needs this,
// since a tokenizer.json describes the whole pipeline.
void apply_class(const TokenizerSettings& settings, json& file) {
  const auto is_on = [&](const char* key) { return settings.config.value(key, json()) == true; };
  file["pre_tokenizer"]["add_prefix_space"] = is_on("add_prefix_space");
  if (settings.pattern_of_qwen) {
    set_split_pattern(file, settings.pattern_of_qwen);
    file["normalizer"] = {{"type", "NFC"}};
  }
  if (!is_on("add_bos_token") && !is_on("add_eos_token")) return;
  const json usual = "<|endoftext|>";
  const json end = settings.end_of_text.is_string() ? settings.end_of_text : usual;
  set_post_processor(
      file, is_on("add_bos_token") ? settings.hf_metadata.value("bos_token", usual) : json(),
      is_on("add_eos_token") ? end : json());
}

// Makes the post-processor agree with add_bos_token, and returns whether that changed it. Only
// Llama's classes let the flag take the token away: with the others, transformers and SGLang add
// it.
bool obey_bos_flag(const TokenizerSettings& settings, const Vocabulary& given, json& file) {
  const json flag = settings.config.value("add_bos_token", json());
  const json bos = settings.hf_metadata.value("bos_token", json());
  const json kind = settings.config.value("tokenizer_class", json());
  const bool adds = flag == true && given.before.empty() && bos.is_string();
  const bool removes = flag == false && given.before == std::vector{find_token(given, bos)} &&
                       kind.is_string() &&
                       kind.get<std::string>().find("Llama") != std::string::npos;
  if (!adds && !removes) return false;
  json after = json::array();
  for (const int32_t id : given.after) after.push_back(token_text(given, id));
  set_post_processor(file, adds ? bos : json(), after);
  return true;
}

// Whether a model's folder, which has no tokenizer that Conclave reads, shows that the model has
// one.
bool needs_tokenizer(const Path& folder, int64_t vocab_size) {
  constexpr int64_t most_for_bytes = 512;  // with special tokens and padding
  return vocab_size > most_for_bytes ||
         std::any_of(fs::directory_iterator(folder), {}, [](const fs::directory_entry& entry) {
           const std::string name = entry.path().filename();
           return name == "tokenizer_config.json" || name == "tekken.json" ||
                  name.ends_with(".model") || name.ends_with(".tiktoken");
         });
}

TokenizerSettings read_tokenizer_settings(const Path& folder) try {
  return TokenizerSettings(folder);
} catch (const json::exception& error) {
  reject(folder.string(), ": tokenizer_config.json or a file beside it is not what was expected: ",
         std::string_view(error.what()).substr(0, 200));
}

// The fingerprint is written as a string, since not every JSON parser keeps 64-bit integers exact.
json own_fields(const Vocabulary& vocabulary) {
  json fields = {{"tokenizer_version", vocabulary.version}};
  if (vocabulary.earlier_fingerprint != 0)
    fields["earlier_fingerprint"] = std::to_string(vocabulary.earlier_fingerprint);
  return fields;
}

void read_earlier_fingerprint(const json& fields, Vocabulary& vocabulary) {
  if (const json text = fields.value("earlier_fingerprint", json()); text.is_string())
    std::istringstream(text.get<std::string>()) >> vocabulary.earlier_fingerprint;
}

[[noreturn]] void reject_sentence_piece_file(const Path& file) {
  reject(file.string(), ": Conclave reads a SentencePiece model only from a tokenizer.json. Give ",
         "it that file, or make it with transformers: ",
         "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)");
}

// transformers would give new ids to special tokens that are not in the vocabulary, and the model
// has no embeddings for those.
json without_absent_tokens(const json& settings, const Vocabulary& vocabulary) {
  json kept = settings;
  const auto is_absent = [&](const json& token) { return find_token(vocabulary, token) < 0; };
  for (const auto& [key, value] : settings.items()) {
    if ((key.ends_with("_token") || key.ends_with("_tokens")) &&
        std::any_of(value.begin(), value.end(), is_absent)) {
      kept.erase(key);
    }
  }
  return kept;
}

Path vocabulary_file_in(const Path& folder) {
  for (const char* name : {"tokenizer.json", "vocab.json", tiktoken_file_name}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  if (fs::exists(folder / "tokenizer.model"))
    reject_sentence_piece_file(folder / "tokenizer.model");
  reject(folder.string(), ": found neither tokenizer.json nor vocab.json with merges.txt here");
}

// Added tokens that come from files other than tokenizer.json are dropped if their id >= `most`.
SharedTokenizer load(const Path& path, int64_t most, HfMetadata hf_metadata) {
  Path file = fs::is_directory(path) ? vocabulary_file_in(path) : path;
  const bool is_tiktoken = file.filename() == tiktoken_file_name;
  if (file.extension() == ".model" && !is_tiktoken) reject_sentence_piece_file(file);
  if (file.filename() == "merges.txt") file.replace_filename("vocab.json");

  const TokenizerSettings settings = read_tokenizer_settings(file.parent_path());
  const bool is_bare = file.filename() == "vocab.json";
  std::string text = is_tiktoken ? json_from_tiktoken_file(file, settings.config)
                     : is_bare   ? json_from_gpt2_files(file)
                                 : std::string(without_bom(read_file(file, largest_json_file)));
  Vocabulary vocabulary =
      read_vocabulary(text, file, settings.version, [&](json& fields, const Vocabulary& given) {
        const bool adds = add_tokens(fields, settings.tokens, most);
        if (!is_bare) return obey_bos_flag(settings, given, fields) || adds;
        const json before = fields;
        apply_class(settings, fields);
        return adds || fields != before;
      });
  vocabulary.end_of_text = find_end_of_text(vocabulary, settings.end_of_text, file);
  read_earlier_fingerprint(settings.config.value("conclave", json::object()), vocabulary);

  hf_metadata.tokenizer = without_absent_tokens(settings.hf_metadata, vocabulary);
  return std::make_shared<Tokenizer>(std::move(vocabulary), std::move(text), file,
                                     hf_metadata.dump());
}

}  // namespace

SharedTokenizer bytes_tokenizer() { return make_tokenizer(Vocabulary::of_bytes(), "bytes"); }

SharedTokenizer make_tokenizer(Vocabulary vocabulary, const std::string& source) {
  const auto text_of = [&](int32_t id) { return to_printable(vocabulary.tokens[id]); };
  json ids;
  for (int32_t id = 0; id < std::ssize(vocabulary.tokens); ++id) ids[text_of(id)] = id;
  json merges = json::array();
  for (const auto& [left, right] : vocabulary.merges)
    merges.push_back(text_of(left) + " " + text_of(right));
  std::string text = tokenizer_json(ids, merges, !vocabulary.patterns.empty()).dump();
  return std::make_shared<Tokenizer>(std::move(vocabulary), std::move(text), source);
}

std::string tokenizer_record(const Tokenizer& tokenizer) {
  json record = own_fields(tokenizer.vocabulary());
  record["end_of_text"] = tokenizer.end_of_text();
  record["heritage"] = json::parse(tokenizer.hf_metadata());
  return record.dump();
}

SharedTokenizer restore_tokenizer(std::string text, const std::string& record,
                                  const std::string& source) {
  return with_json(record, source, [&](const json& fields) -> SharedTokenizer {
    const int64_t version = whole_number(fields.value("tokenizer_version", json(1U)));
    Vocabulary vocabulary = read_vocabulary(text, source, version, nullptr);
    vocabulary.end_of_text =
        find_end_of_text(vocabulary, whole_number(fields.at("end_of_text")), source);
    read_earlier_fingerprint(fields, vocabulary);
    const json hf_metadata = fields.value("heritage", json::object());
    HfMetadata::parse(hf_metadata);  // throws here if a member has the wrong type
    return std::make_shared<Tokenizer>(std::move(vocabulary), std::move(text), source,
                                       hf_metadata.dump());
  });
}

bool holds_tokenizer(const Path& folder) {
  return fs::exists(folder / "tokenizer.json") || fs::exists(folder / "vocab.json") ||
         holds_kimi_tokenizer(folder);
}

SharedTokenizer load_tokenizer(const Path& path) { return load(path, INT32_MAX, {}); }

SharedTokenizer load_model_tokenizer(const Path& folder) {
  HfMetadata hf_metadata;
  hf_metadata.read_model(folder);
  const auto size = token_ids(read_text_model_settings(folder), "vocab_size");
  if (!holds_tokenizer(folder) && !fs::exists(folder / "tokenizer.model")) {
    hf_metadata.is_placeholder = needs_tokenizer(folder, size.empty() ? 0 : size[0]);
    const SharedTokenizer bytes = bytes_tokenizer();
    const std::string source = hf_metadata.is_placeholder ? folder.string() : bytes->source();
    return std::make_shared<Tokenizer>(bytes->vocabulary(), bytes->json(), source,
                                       hf_metadata.dump());
  }
  const int64_t most = size.empty() ? INT32_MAX : size[0];
  return within_vocabulary(load(folder, most, std::move(hf_metadata)), most);
}

SharedTokenizer within_vocabulary(const SharedTokenizer& tokenizer, int64_t vocab_size) {
  const Vocabulary& whole = tokenizer->vocabulary();
  const auto is_beyond = [&](int64_t id) { return id >= vocab_size; };
  const int64_t added = std::ranges::count_if(whole.added, is_beyond, &AddedToken::id);
  // The tokenizer cannot do without an ordinary token, or one that it writes unasked.
  if (added == 0 || added < tokenizer->size() - vocab_size || is_beyond(whole.end_of_text) ||
      is_beyond(whole.unknown) || std::ranges::any_of(whole.before, is_beyond) ||
      std::ranges::any_of(whole.after, is_beyond)) {
    return tokenizer;
  }
  json file = json::parse(tokenizer->json());
  json kept = json::array();
  for (const json& token : file.at("added_tokens")) {
    if (!is_beyond(token.at("id"))) kept.push_back(token);
    if (is_beyond(token.at("id")))
      file["model"]["vocab"].erase(token.at("content").get<std::string>());
  }
  file["added_tokens"] = kept;
  std::string text = file.dump();
  Vocabulary vocabulary = read_vocabulary(text, tokenizer->source(), whole.version, nullptr);
  vocabulary.end_of_text = whole.end_of_text;
  vocabulary.earlier_fingerprint = tokenizer->fingerprint();  // every id keeps its meaning
  HfMetadata hf_metadata = HfMetadata::of(*tokenizer);
  hf_metadata.tokenizer = without_absent_tokens(hf_metadata.tokenizer, vocabulary);
  return std::make_shared<Tokenizer>(std::move(vocabulary), std::move(text), tokenizer->source(),
                                     hf_metadata.dump());
}

void save_tokenizer(const Tokenizer& tokenizer, const Path& folder, const json& others) {
  const HfMetadata hf_metadata = HfMetadata::of(tokenizer);
  if (hf_metadata.is_placeholder) return;
  write_file(folder / "tokenizer.json", tokenizer.json());
  const std::string end_of_text = token_text(tokenizer.vocabulary(), tokenizer.end_of_text());
  // A model's own tokenizer class would otherwise replace parts of tokenizer.json.
  json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                   {"eos_token", end_of_text},
                   {"pad_token", end_of_text},
                   {"split_special_tokens", tokenizer.is_bytes()},
                   {"model_input_names", {"input_ids", "attention_mask"}},
                   {"clean_up_tokenization_spaces", false},
                   {"conclave", own_fields(tokenizer.vocabulary())}};
  settings.update(hf_metadata.tokenizer);
  for (const auto& [key, value] : others.items()) settings.emplace(key, value);
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  if (vocabulary.before == std::vector{find_token(vocabulary, settings.value("bos_token", json()))})
    settings["add_bos_token"] = true;
  write_file(folder / "tokenizer_config.json", to_line(settings) + "\n");
}

}  // namespace conclave
