#include "core/tokenizer/files/tokenizer_json.h"

#include <set>
#include <utility>

#include "core/tokenizer/known_patterns.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

using nlohmann::json;

constexpr int64_t most_tokens = int64_t{1} << 24;

bool is_set(const json& fields, const char* key) {
  const json value = fields.value(key, json());
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.is_null() && value != false && value != 0;
}

bool is_mark(const json& fields, const char* key) {
  return fields.value(key, json()) == std::string(space_mark);
}

class Parser {
 public:
  explicit Parser(const std::string& source) : source_(source) {}

  Vocabulary parse(const json& file) {
    const json& model = file.at("model");
    const std::string type = model.value("type", model.contains("merges") ? "BPE" : "not BPE");
    if (type != "BPE") unsupported(type);
    for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      if (is_set(model, option)) unsupported(concat("BPE with ", option));
    }
    read_normalizer(file.value("normalizer", json()));
    read_pre_tokenizer(file.value("pre_tokenizer", json()));
    vocabulary_.ignore_merges = is_set(model, "ignore_merges");
    style_.byte_fallback = is_set(model, "byte_fallback");
    check_kind();
    read_tokens(model.at("vocab"), file.value("added_tokens", json::array()));
    read_merges(model.at("merges"), model.at("vocab"));
    if (const json text = model.value("unk_token", json());
        text.is_string() && model["vocab"].contains(text)) {
      vocabulary_.unknown = token_id(model["vocab"][text.get<std::string>()]);
      vocabulary_.fuses_unknown = is_set(model, "fuse_unk");
    }
    read_post_processor(file.value("post_processor", json()));
    if (!is_byte_level()) {
      style_.pieces = vocabulary_.tokens;
      for (std::string& token : vocabulary_.tokens) token = style_.decode(token);
      vocabulary_.sentence_piece = std::move(style_);
    }
    return std::move(vocabulary_);
  }

 private:
  [[noreturn]] void unsupported(const std::string& kind) const {
    reject(source_, ": this tokenizer is ", kind,
           "; Conclave reads byte-level BPE, such as GPT-2's and Qwen's, and SentencePiece-style ",
           "BPE, such as Mixtral's");
  }

  [[nodiscard]] bool is_byte_level() const { return last_step_ == "ByteLevel"; }

  // The steps must all belong to one of the two kinds.
  void check_kind() const {
    if (is_byte_level()) {
      if (style_.byte_fallback) unsupported("byte-level BPE with byte_fallback");
      if (style_.normalizer_prepends) unsupported("byte-level BPE with a Prepend normalizer");
      if (style_.normalizer_replaces) unsupported("byte-level BPE with a Replace normalizer");
      return;
    }
    if (last_step_.empty() && !style_.normalizer_replaces)
      unsupported("BPE without a ByteLevel or Metaspace pre-tokenizer");
    if (vocabulary_.nfc) unsupported("SentencePiece-style BPE with an NFC normalizer");
    if (vocabulary_.ignore_merges) unsupported("SentencePiece-style BPE with ignore_merges");
    if (!vocabulary_.patterns.empty())
      unsupported("SentencePiece-style BPE with a Split or Digits pre-tokenizer");
  }

  void read_normalizer(const json& normalizer) {
    if (normalizer.is_null()) return;
    const std::string type = normalizer.at("type");
    if (type == "Sequence") {
      for (const json& inner : normalizer.at("normalizers")) read_normalizer(inner);
    } else if (type == "NFC") {
      vocabulary_.nfc = true;
    } else if (type == "Prepend" && is_mark(normalizer, "prepend") && !style_.normalizer_prepends) {
      style_.normalizer_prepends = true;
    } else if (type == "Replace" && is_mark(normalizer, "content") &&
               normalizer.at("pattern").value("String", json()) == " ") {
      style_.normalizer_replaces = true;
    } else {
      unsupported(concat("BPE with a ", type, " normalizer",
                         type == "Prepend" || type == "Replace" ? " of another form" : ""));
    }
  }

  void read_metaspace(const json& step) {
    using Prefix = SentencePiece::Prefix;
    if (!is_mark(step, "replacement"))
      unsupported(concat("BPE with a Metaspace replacement other than ", space_mark));
    const std::string scheme = step.value("prepend_scheme", "always");
    if (scheme != "first" && scheme != "always" && scheme != "never")
      unsupported(concat("BPE with the prepend_scheme \"", scheme, '"'));
    if (scheme != "never" && step.value("add_prefix_space", json()) != false)
      style_.prefix = scheme == "first" ? Prefix::first : Prefix::always;
    style_.splits = step.value("split", json()) != false;
  }

  void read_split(const json& step) {
    const json& pattern = step.at("pattern");
    const bool is_inverted = is_set(step, "invert");
    // Gemma splits at spaces, of which its normaliser has left none.
    if (style_.normalizer_replaces && !is_inverted && pattern.value("String", json()) == " ")
      return;
    // Granite 4 and MiniMax drop the text between matches, of which their patterns leave none.
    const bool keeps_matches = step.at("behavior") == "Removed" && is_inverted;
    if (!pattern.contains("Regex") ||
        (step["behavior"] != "Isolated" &&
         !(keeps_matches && is_known_to_match_everything(pattern["Regex"])))) {
      unsupported("BPE with a Split pre-tokenizer of another form");
    }
    vocabulary_.patterns.push_back(pattern["Regex"]);
  }

  void read_pre_tokenizer(const json& step) {
    if (step.is_null()) return;
    const std::string type = step.at("type");
    if (!last_step_.empty()) unsupported(concat("BPE with a ", type, " step after ", last_step_));
    if (type == "Sequence") {
      for (const json& inner : step.at("pretokenizers")) read_pre_tokenizer(inner);
    } else if (type == "ByteLevel") {
      if (is_set(step, "add_prefix_space")) unsupported("BPE with add_prefix_space");
      if (step.value("use_regex", true)) vocabulary_.patterns.emplace_back(gpt2_pattern);
      last_step_ = type;
    } else if (type == "Metaspace") {
      read_metaspace(step);
      last_step_ = type;
    } else if (type == "Digits") {
      vocabulary_.patterns.emplace_back(is_set(step, "individual_digits") ? "\\p{N}" : "\\p{N}+");
    } else if (type == "Split") {
      read_split(step);
    } else {
      unsupported(concat("BPE with a ", type, " pre-tokenizer"));
    }
  }

  void read_post_processor(const json& step) {
    if (step.is_null() || step.at("type") == "ByteLevel") return;
    const std::string type = step["type"];
    if (type == "Sequence") {
      for (const json& inner : step.at("processors")) read_post_processor(inner);
    } else if (std::exchange(has_template_, true)) {
      unsupported("BPE with two post-processors that add tokens");
    } else if (type == "TemplateProcessing") {
      read_template(step.at("single"), step.at("special_tokens"));
    } else if (type == "RobertaProcessing" || type == "BertProcessing") {
      vocabulary_.before = {token_id(step.at("cls").at(1))};
      vocabulary_.after = {token_id(step.at("sep").at(1))};
    } else {
      unsupported(concat("BPE with a ", type, " post-processor"));
    }
  }

  void read_template(const json& pieces, const json& special_tokens) {
    constexpr size_t most = 1024;
    int texts = 0;
    for (const json& piece : pieces) {
      if (piece.contains("Sequence")) {
        ++texts;
        continue;
      }
      std::vector<int32_t>& side = texts == 0 ? vocabulary_.before : vocabulary_.after;
      const std::string name = piece.at("SpecialToken").at("id");
      for (const json& id : special_tokens.at(name).at("ids")) side.push_back(token_id(id));
      if (side.size() > most)
        unsupported(concat("BPE with a post-processor that adds over ", most, " tokens"));
    }
    if (texts != 1) unsupported(concat("BPE with a post-processor that has $A ", texts, " times"));
  }

  [[nodiscard]] int32_t token_id(const json& id) const {
    if (whole_number(id) >= std::ssize(vocabulary_.tokens))
      reject(source_, ": the post-processor's token ", id, " is not in the vocabulary");
    return id;
  }

  // The vocabulary's entry for `id`. Ids may have gaps, but are bounded so that a small file cannot
  // cause a huge allocation.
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
      const json& id = token.at("id");
      slot(id, count) = added_texts[whole_number(id)] = content;
      vocabulary_.added.push_back(
          {id, is_set(token, "special"), is_set(token, "normalized"), ids.contains(content)});
    }
    for (const auto& [text, id] : ids.get_ref<const json::object_t&>()) {
      std::string& bytes = slot(id, count);
      if (added_texts.contains(id) && bytes == text) continue;
      if (!bytes.empty()) reject(source_, ": two tokens have id ", id);
      if (text.empty()) reject(source_, ": the token with id ", id, " is empty");
      bytes = is_byte_level() ? from_printable(text).value_or("") : text;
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
  SentencePiece style_;
  std::string last_step_;  // ByteLevel or Metaspace, once read; no pre-tokenizer may follow it
  bool has_template_ = false;
};

json byte_level(bool splits) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", false},
          {"trim_offsets", false},
          {"use_regex", splits}};
}

// The tokenizers library requires every one of these fields.
json added_token(const json& token, const json& id) {
  const bool is_special = is_set(token, "special");
  return {{"id", id},
          {"content", token.at("content")},
          {"special", is_special},
          {"single_word", is_set(token, "single_word")},
          {"lstrip", is_set(token, "lstrip")},
          {"rstrip", is_set(token, "rstrip")},
          {"normalized", token.value("normalized", !is_special)}};
}

}  // namespace

Vocabulary parse_vocabulary(const json& file, const std::string& source) {
  return Parser(source).parse(file);
}

json tokenizer_json(const json& ids, const json& merges, bool splits) {
  json added = json::array();
  if (ids.contains("<|endoftext|>")) {
    added.push_back(
        added_token({{"content", "<|endoftext|>"}, {"special", true}}, ids["<|endoftext|>"]));
  }
  return {{"version", "1.0"},
          {"added_tokens", added},
          {"pre_tokenizer", byte_level(splits)},
          {"decoder", byte_level(splits)},
          {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", merges}}}};
}

void set_split_pattern(json& file, const std::string& pattern) {
  const json split = {{"type", "Split"},
                      {"pattern", {{"Regex", pattern}}},
                      {"behavior", "Isolated"},
                      {"invert", false}};
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {split, byte_level(false)}}};
}

void set_post_processor(json& file, const json& before, const json& after) {
  json processor = {{"type", "TemplateProcessing"}, {"special_tokens", json::object()}};
  const auto append = [&](const char* form, const char* sequence, int type) {
    const auto append_tokens = [&](const json& texts) {
      for (const std::string text : texts) {
        json id = file.at("model").at("vocab").value(text, json());
        for (const json& token : file.value("added_tokens", json::array())) {
          if (token.at("content") == text) id = token.at("id");
        }
        if (id.is_null()) continue;
        processor[form].push_back({{"SpecialToken", {{"id", text}, {"type_id", type}}}});
        processor["special_tokens"][text] = {
            {"id", text}, {"ids", json::array({id})}, {"tokens", json::array({text})}};
      }
    };
    append_tokens(before);
    processor[form].push_back({{"Sequence", {{"id", sequence}, {"type_id", type}}}});
    append_tokens(after);
  };
  append("single", "A", 0);
  append("pair", "A", 0);
  append("pair", "B", 1);
  file["post_processor"] = processor;
}

// A token that is in the vocabulary keeps its id. A new token gets the next id, regardless of the
// id that its file gives it.
bool add_tokens(json& file, const json& tokens, int64_t most) {
  const json& ids = file.at("model").at("vocab");
  std::set<int64_t> taken;
  for (const json& id : ids) taken.insert(whole_number(id));
  json list = json::array();
  std::set<std::string> seen;
  auto next = static_cast<int64_t>(ids.size());
  bool changes = false;
  const auto add = [&](const json& token, bool is_listed) {
    const std::string text = token.at("content");
    if (!seen.insert(text).second) return;
    int64_t id = ids.contains(text) ? whole_number(ids[text]) : next;
    // If the vocabulary's ids have gaps, the tokenizers library would give two tokens one id.
    if (!ids.contains(text) && taken.contains(id))
      id = is_listed ? whole_number(token.at("id")) : *taken.rbegin() + 1;
    if (!is_listed && id >= most) return;
    changes = changes || !is_listed || token.at("id") != id;
    list.push_back(is_listed ? token : added_token(token, id));
    list.back()["id"] = static_cast<uint64_t>(id);
    taken.insert(id);
    next = std::max(next, id + 1);
  };
  for (const json& token : file.value("added_tokens", json::array())) add(token, true);
  for (const json& token : tokens) add(token, false);
  if (changes) file["added_tokens"] = list;
  return changes;
}

}  // namespace conclave
