#include "core/tokenizer/tokenizer_files.h"

#include "core/tokenizer/unicode.h"
#include "core/util/json.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t most_tokens = int64_t{1} << 24;

bool is_set(const json& fields, const char* key) {
  const json value = fields.value(key, json());
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.is_null() && value != false && value != 0;
}

class Parser {
 public:
  explicit Parser(const std::string& source) : source_(source) {}

  Vocabulary parse(const json& file) {
    const json& model = file.at("model");
    const std::string type = model.value("type", model.contains("merges") ? "BPE" : "not BPE");
    if (type != "BPE") unsupported(type);
    for (const char* option :
         {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      if (is_set(model, option)) unsupported(concat("BPE with ", option));
    }
    read_normalizer(file.value("normalizer", json()));
    read_pre_tokenizer(file.value("pre_tokenizer", json()));
    if (!is_byte_level_) unsupported("BPE without a ByteLevel pre-tokenizer");
    vocabulary_.prefers_whole_words = is_set(model, "ignore_merges");
    read_tokens(model.at("vocab"), file.value("added_tokens", json::array()));
    read_merges(model.at("merges"), model.at("vocab"));
    return std::move(vocabulary_);
  }

 private:
  [[noreturn]] void unsupported(const std::string& kind) const {
    reject(source_, ": this tokenizer is ", kind,
           "; Conclave reads byte-level BPE, such as GPT-2's ", "and Qwen's");
  }

  void read_normalizer(const json& normalizer) {
    if (normalizer.is_null()) return;
    const std::string type = normalizer.at("type");
    if (type == "Sequence") {
      for (const json& inner : normalizer.at("normalizers")) read_normalizer(inner);
    } else if (type == "NFC") {
      vocabulary_.nfc = true;
    } else {
      unsupported(concat("BPE with a ", type, " normalizer"));
    }
  }

  void read_pre_tokenizer(const json& step) {
    if (step.is_null()) return;
    const std::string type = step.at("type");
    if (is_byte_level_) unsupported(concat("BPE with a ", type, " step after ByteLevel"));
    if (type == "Sequence") {
      for (const json& inner : step.at("pretokenizers")) read_pre_tokenizer(inner);
    } else if (type == "ByteLevel") {
      if (is_set(step, "add_prefix_space")) unsupported("BPE with add_prefix_space");
      if (step.value("use_regex", true)) vocabulary_.patterns.emplace_back(gpt2_pattern);
      is_byte_level_ = true;
    } else if (type == "Digits") {
      vocabulary_.patterns.emplace_back(is_set(step, "individual_digits") ? "\\p{N}" : "\\p{N}+");
    } else if (type == "Split" && step.at("behavior") == "Isolated" &&
               step.at("pattern").contains("Regex")) {
      vocabulary_.patterns.push_back(step["pattern"]["Regex"]);
    } else {
      unsupported(
          concat("BPE with a ", type, " pre-tokenizer", type == "Split" ? " of another form" : ""));
    }
  }

  // Ids may leave gaps, but not so many that a small file could claim much memory.
  std::string& slot(const json& id, size_t count) {
    const int64_t index = whole_number(id);
    if (index >= std::min<int64_t>(most_tokens, 2 * static_cast<int64_t>(count) + 65536)) {
      reject(source_, ": token id ", index, " is far past the vocabulary's ", count, " tokens");
    }
    if (index >= std::ssize(vocabulary_.tokens)) vocabulary_.tokens.resize(index + 1);
    return vocabulary_.tokens[index];
  }

  void read_tokens(const json& ids, const json& added) {
    const size_t count = ids.size() + added.size();
    std::map<int64_t, std::string> added_texts;
    for (const json& token : added) {
      const std::string content = token.at("content");
      for (const char* option : {"lstrip", "rstrip", "single_word"}) {
        if (is_set(token, option)) unsupported(concat("BPE with ", option, " on ", content));
      }
      if (content.empty()) reject(source_, ": an added token is empty");
      slot(token.at("id"), count) = added_texts[whole_number(token["id"])] = content;
      vocabulary_.added.push_back(
          {token["id"], is_set(token, "special"), is_set(token, "normalized")});
    }
    for (const auto& [text, id] : ids.get_ref<const json::object_t&>()) {
      std::string& bytes = slot(id, count);
      if (added_texts.contains(id) && bytes == text) continue;
      if (!bytes.empty()) reject(source_, ": two tokens have id ", id);
      bytes = from_printable(text).value_or("");
      if (bytes.empty()) unsupported(concat("not byte-level: it has the token \"", text, '"'));
    }
  }

  void read_merges(const json& merges, const json& ids) {
    for (const json& merge : merges) {
      std::pair<std::string, std::string> texts;
      if (merge.is_string()) {
        const auto& line = merge.get_ref<const std::string&>();
        texts = {line.substr(0, line.find(' ')), line.substr(line.find(' ') + 1)};
      } else {
        texts = merge;
      }
      if (!ids.contains(texts.first) || !ids.contains(texts.second) || merge == texts.first) {
        reject(source_, ": the merge ", merge, " is not two tokens of the vocabulary");
      }
      vocabulary_.merges.emplace_back(ids[texts.first], ids[texts.second]);
    }
  }

  const std::string& source_;
  Vocabulary vocabulary_;
  bool is_byte_level_ = false;
};

std::string tokenizer_json(const json& ids, const json& merges, bool splits) {
  const json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", false},
                           {"use_regex", splits}};
  json added = json::array();
  if (ids.contains("<|endoftext|>")) {
    added.push_back({{"id", ids["<|endoftext|>"]},
                     {"content", "<|endoftext|>"},
                     {"special", true},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false}});
  }
  return json{{"version", "1.0"},
              {"added_tokens", added},
              {"pre_tokenizer", byte_level},
              {"decoder", byte_level},
              {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", merges}}}}
      .dump();
}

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
                        [&](const json& ids) { return tokenizer_json(ids, merges, true); });
}

json optional_field(const Path& file, const char* key) {
  if (!fs::exists(file)) return {};
  return with_json_file(file, [&](const json& fields) { return fields.value(key, json()); });
}

// `wanted` is an id, a token's text, or null.
SharedTokenizer assemble(std::string text, const std::string& source, const json& wanted) {
  Vocabulary vocabulary =
      with_json(text, source, [&](const json& file) { return Parser(source).parse(file); });
  std::vector<std::string> names{"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"};
  if (wanted.is_string()) names = {wanted};
  if (wanted.is_number_unsigned()) {
    vocabulary.end_of_text =
        static_cast<int32_t>(std::min<uint64_t>(wanted.get<uint64_t>(), INT32_MAX));
  } else {
    const auto found = std::ranges::find_first_of(vocabulary.tokens, names);
    if (found == vocabulary.tokens.end()) {
      reject(source, ": found no end-of-text token such as ", names[0],
             ". Name one as eos_token in a tokenizer_config.json beside it");
    }
    vocabulary.end_of_text = static_cast<int32_t>(found - vocabulary.tokens.begin());
  }
  return std::make_shared<Tokenizer>(std::move(vocabulary), std::move(text), source);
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
  std::string text = tokenizer_json(ids, merges, !vocabulary.patterns.empty());
  return std::make_shared<Tokenizer>(std::move(vocabulary), std::move(text), source);
}

SharedTokenizer parse_tokenizer(std::string json, const std::string& source,
                                std::optional<int64_t> end_of_text) {
  return assemble(
      std::move(json), source,
      end_of_text ? nlohmann::json(static_cast<uint64_t>(*end_of_text)) : nlohmann::json());
}

bool holds_tokenizer(const Path& folder) {
  return fs::exists(folder / "tokenizer.json") || fs::exists(folder / "vocab.json");
}

SharedTokenizer load_tokenizer(const Path& path) {
  Path file = path;
  if (fs::is_directory(path)) {
    if (!holds_tokenizer(path)) {
      reject(path.string(), ": found neither tokenizer.json nor vocab.json with merges.txt here");
    }
    file = path / (fs::exists(path / "tokenizer.json") ? "tokenizer.json" : "vocab.json");
  }
  if (file.extension() == ".model") {
    reject(file.string(), ": this is a SentencePiece model; Conclave reads byte-level BPE");
  }
  if (file.filename() == "merges.txt") file.replace_filename("vocab.json");

  json wanted = optional_field(file.parent_path() / "tokenizer_config.json", "eos_token");
  if (wanted.is_object()) wanted = wanted.value("content", json());
  if (wanted.is_null()) wanted = optional_field(file.parent_path() / "config.json", "eos_token_id");
  if (wanted.is_array() && !wanted.empty()) wanted = json(wanted[0]);
  return assemble(file.filename() == "vocab.json"
                      ? json_from_gpt2_files(file)
                      : std::string(without_bom(read_file(file, largest_json_file))),
                  file.string(), wanted);
}

void save_tokenizer(const Tokenizer& tokenizer, const Path& folder) {
  write_file(folder / "tokenizer.json", tokenizer.json());
  // A model's own tokenizer class would otherwise replace parts of tokenizer.json.
  const Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                         {"eos_token", tokenizer.vocabulary().tokens[tokenizer.end_of_text()]},
                         {"split_special_tokens", tokenizer.is_bytes()},
                         {"model_input_names", {"input_ids", "attention_mask"}},
                         {"clean_up_tokenization_spaces", false}};
  write_file(folder / "tokenizer_config.json", to_line(settings) + "\n");
}

}  // namespace conclave
