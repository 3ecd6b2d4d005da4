#include "core/formats/gguf/vocabulary.h"

#include "core/tokenizer/encoder.h"
#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/known_patterns.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

enum GgufTokenType : std::uint8_t { normal = 1, unknown, control, user_defined, unused, one_byte };

// llama.cpp leaves control tokens out of a model's text, where its parser of answers needs these.
constexpr std::array gemma4_markup{"<|channel>",      "<channel|>", "<|tool_call>",
                                   "<tool_call|>",    "<|\"|>",     "<|tool_response>",
                                   "<tool_response|>"};

constexpr const char* han_and_kana_pattern = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+";

constexpr const char* deepseek_pattern =
    R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)"
    R"(| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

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
std::string pre_tokenizer_name(const Tokenizer& tokenizer, std::vector<std::string>& warnings) {
  struct Known {
    const char* name;
    std::vector<std::string> patterns;
    bool ignores_merges;
  };
  // llama.cpp's "glm4" lacks GLM-4.5's ignore_merges, and its "olmo" is the same as "gpt-2".
  std::vector<Known> names{
      {"gpt-2", {gpt2_pattern}, false},
      {"smollm", {"\\p{N}", gpt2_pattern}, false},
      {"qwen2", {qwen_pattern}, false},
      {"qwen35", {qwen3_5_pattern}, false},
      {"llama-bpe", {llama3_pattern}, true},
      {"dbrx", {llama3_pattern}, false},
      {"deepseek-v3", {"\\p{N}{1,3}", han_and_kana_pattern, deepseek_pattern}, false},
      {"gpt-4o", {o200k_pattern}, false},
      {"tekken", {tekken_pattern}, true},
      {"kimi-k2", {kimi_pattern}, false}};
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  std::vector<std::string> patterns = vocabulary.patterns;
  std::ranges::transform(patterns, patterns.begin(), escape_line_breaks);
  std::erase_if(names, [&](const Known& known) { return known.patterns != patterns; });
  for (const Known& known : names) {
    if (known.ignores_merges == vocabulary.ignore_merges) return known.name;
  }
  if (names.empty() && !vocabulary.merges.empty())
    refuse_tokenizer("llama.cpp does not know the split pattern of its data.tokenizer");
  // Without merges the pattern makes no difference.
  const Known nearest = names.empty() ? Known{"gpt-2", {}, false} : names[0];
  const int32_t id = nearest.ignores_merges == vocabulary.ignore_merges
                         ? -1
                         : first_token_needing_ignore_merges(tokenizer);
  if (id < 0) return nearest.name;
  const std::string token = concat('"', token_text(vocabulary, id), '"');
  if (nearest.ignores_merges) {
    refuse_tokenizer("the merges of its data.tokenizer never make the token ", token,
                     ", and llama.cpp would, as with ignore_merges");
  }
  // tiktoken always has the setting, so refusing would rule out the published model.
  if (patterns != std::vector<std::string>{kimi_pattern}) {
    refuse_tokenizer("its data.tokenizer needs ignore_merges for the token ", token,
                     ", and llama.cpp has that setting only with other split patterns");
  }
  warnings.push_back(concat(
      "llama.cpp lacks ignore_merges for this tokenizer, so it splits words such as ", token));
  return nearest.name;
}

// `text_of` gives a token as GGUF lists it.
template <class TextOf>
void describe_merges(const Vocabulary& vocabulary, const TextOf& text_of, GgufMetadata& metadata) {
  std::vector<std::string> merges;
  merges.reserve(vocabulary.merges.size());
  for (const auto& [left, right] : vocabulary.merges)
    merges.push_back(text_of(left) + " " + text_of(right));
  metadata.list("tokenizer.ggml.merges", GgufValue::text, merges);
}

std::vector<std::string> describe_byte_level(const Tokenizer& tokenizer, GgufMetadata& metadata) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  std::vector<std::string> warnings;
  const std::string name = pre_tokenizer_name(tokenizer, warnings);
  metadata.text("tokenizer.ggml.model", "gpt2");
  metadata.text("tokenizer.ggml.pre", name);
  describe_merges(
      vocabulary, [&](int32_t id) { return to_printable(vocabulary.tokens[id]); }, metadata);
  if (name == "gpt-4o" || name == "tekken" || name == "kimi-k2") {
    warnings.push_back(concat(
        "llama.cpp approximates the tokenizer's split pattern, so it may give other ids to a word ",
        "with a combining mark, or with mixed case",
        name == "kimi-k2" ? "" : " and a letter outside ASCII"));
  }
  return warnings;
}

void check_sentence_piece(const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const SentencePiece& style = *vocabulary.sentence_piece;
  if (!tokenizer.covers_every_character())
    refuse_tokenizer(
        "llama.cpp needs byte_fallback with a token for every byte in its data.tokenizer");
  for (const auto& [left, right] : vocabulary.merges) {
    const std::string& first = style.pieces[left];
    const std::string& second = style.pieces[right];
    if (style.byte_of(first) >= 0 || style.byte_of(second) >= 0) {
      refuse_tokenizer("its data.tokenizer merges a byte token into \"", first, second,
                       "\", and llama.cpp never does");
    }
    if (style.splits && second.starts_with(space_mark)) {
      refuse_tokenizer("Metaspace's split keeps its data.tokenizer from making the token \"", first,
                       second, "\", and llama.cpp does not split");
    }
  }
}

// llama.cpp has no list of merges for this kind. It joins any two neighbours that spell a token,
// highest score first. In any text, a token is made by the same merge that completes it when its
// spelling is encoded alone, so the rank of that merge gives the same order.
std::vector<float> merge_scores(const Tokenizer& tokenizer, const std::vector<int32_t>& types) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  Encoder encoder(std::make_shared<Tokenizer>(tokenizer));
  // llama.cpp turns a character into bytes only after merging.
  const auto starts_character = [&](int32_t id) {
    return !continues_character(vocabulary.tokens[id][0]);
  };
  std::vector<float> scores(types.size());
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (types[id] != normal) continue;
    const std::string& piece = vocabulary.spellings()[id];
    std::vector<int32_t> ids;
    scores[id] = static_cast<float>(-1 - encoder.merge_word(piece, ids));
    if (std::ranges::count_if(ids, starts_character) == 2) {
      refuse_tokenizer("the merges of its data.tokenizer never make the token \"", piece,
                       "\", and llama.cpp would");
    }
  }
  return scores;
}

// llama.cpp's "gemma4" follows the merges and puts no mark first. But it cuts the text around each
// run of line breaks, and takes such a run whole if it is a token.
bool fits_gemma4(const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const SentencePiece& style = *vocabulary.sentence_piece;
  if (!style.normalizer_replaces || style.normalizer_prepends ||
      style.prefix != SentencePiece::Prefix::never) {
    return false;
  }
  return std::ranges::none_of(vocabulary.merges, [&](const auto& merge) {
    const std::string& first = style.pieces[merge.first];
    const std::string& second = style.pieces[merge.second];
    // A space parts the two tokens of a merge in GGUF.
    return (first + second).find(' ') != std::string::npos ||
           first.ends_with('\n') != second.starts_with('\n');
  });
}

std::vector<std::string> describe_gemma4(const Tokenizer& tokenizer,
                                         const std::vector<int32_t>& types,
                                         GgufMetadata& metadata) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const std::vector<std::string>& pieces = vocabulary.spellings();
  metadata.text("tokenizer.ggml.model", "gemma4");
  metadata.flag("tokenizer.ggml.add_space_prefix", false);
  describe_merges(vocabulary, [&](int32_t id) { return pieces[id]; }, metadata);

  std::vector<std::string> warnings;
  if (vocabulary.before.empty())
    warnings.emplace_back("llama.cpp puts BOS before every text, which the tokenizer does not");
  Encoder encoder(std::make_shared<Tokenizer>(tokenizer));
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (types[id] != normal || pieces[id].find_first_not_of('\n') != std::string::npos) continue;
    std::vector<int32_t> ids;
    encoder.merge_word(pieces[id], ids);
    if (ids.size() == 1) continue;
    warnings.push_back(concat("llama.cpp makes one token of ", pieces[id].size(),
                              " line breaks, which the tokenizer's merges do not"));
    break;
  }
  return warnings;
}

std::vector<std::string> describe_sentence_piece(const Tokenizer& tokenizer,
                                                 const std::vector<int32_t>& types,
                                                 GgufMetadata& metadata) {
  using Prefix = SentencePiece::Prefix;
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const SentencePiece& style = *vocabulary.sentence_piece;
  check_sentence_piece(tokenizer);
  std::vector<std::string> warnings;
  if (fits_gemma4(tokenizer)) {
    warnings = describe_gemma4(tokenizer, types, metadata);
  } else {
    metadata.text("tokenizer.ggml.model", "llama");
    metadata.text("tokenizer.ggml.pre", "default");
    metadata.list("tokenizer.ggml.scores", GgufValue::f32, merge_scores(tokenizer, types));
    metadata.flag("tokenizer.ggml.add_space_prefix",
                  style.normalizer_prepends || style.prefix != Prefix::never);
  }

  // llama.cpp's prefix is that of the Prepend normaliser.
  if (!style.normalizer_prepends && style.prefix != Prefix::never) {
    warnings.push_back(concat(
        "llama.cpp does not follow the tokenizer's prepend_scheme. It puts one more space before ",
        style.prefix == Prefix::first
            ? "a text that starts with a space, and before text that follows a special token"
            : "a space that starts a text or follows a special token"));
  }
  for (const AddedToken& added : vocabulary.added) {
    const std::string& content = style.pieces[added.id];
    const bool changes = style.normalizer_prepends ||
                         (style.normalizer_replaces && vocabulary.tokens[added.id] != content);
    if (!added.after_normalizing || !changes) continue;
    warnings.push_back(concat("llama.cpp ignores \"normalized\" on added tokens such as \"",
                              content, "\", so it may give other ids to a text that contains one"));
    break;
  }
  return warnings;
}

}  // namespace

std::vector<std::string> describe_vocabulary(const Tokenizer& tokenizer, int64_t vocab_size,
                                             GgufMetadata& metadata) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const std::vector<std::string>& spellings = vocabulary.spellings();
  const auto& style = vocabulary.sentence_piece;
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (int64_t id = 0; id < vocab_size; ++id) {
    if (id >= tokenizer.size() || spellings[id].empty()) {
      tokens.push_back(concat("[PAD", id, "]"));
      types.push_back(unused);
    } else {
      tokens.push_back(style ? spellings[id] : to_printable(spellings[id]));
      types.push_back(style && style->byte_of(spellings[id]) >= 0 ? one_byte : normal);
    }
  }
  for (const AddedToken& added : vocabulary.added) {
    if (types[added.id] == one_byte) continue;
    tokens[added.id] = spellings[added.id];
    const bool is_hidden =
        added.is_special && std::ranges::count(gemma4_markup, tokens[added.id]) == 0;
    types[added.id] = is_hidden ? control : user_defined;
    if (style && added.id == vocabulary.unknown) types[added.id] = unknown;
  }
  metadata.list("tokenizer.ggml.tokens", GgufValue::text, tokens);
  metadata.list("tokenizer.ggml.token_type", GgufValue::i32, types);
  return style ? describe_sentence_piece(tokenizer, types, metadata)
               : describe_byte_level(tokenizer, metadata);
}

}  // namespace conclave
