#include "core/chat/conversation_encoder.h"

#include "core/chat/answers.h"
#include "core/chat/jinja/from_json.h"
#include "core/chat/row_shapes.h"
#include "core/tokenizer/encoder.h"

namespace conclave {
namespace {

jinja::List as_messages(const Json& messages) { return *jinja::value_from_json(messages).list(); }

bool has_parts(const Json& message) {
  const auto is_text = [](const Json& part) {
    return part.is_object() && part.value("type", Json()) == "text" &&
           part.value("text", Json()).is_string();
  };
  const auto content = message.find("content");
  return content != message.end() && content->is_array() &&
         std::all_of(content->begin(), content->end(), is_text);
}

// Many templates take only strings as content, and would drop a list of parts or print it as Python
// does. A template gets the lists only if it treats a list of one part as that part's text.
jinja::List messages_for(Renderer& renderer, const Json& messages) {
  if (std::none_of(messages.begin(), messages.end(), has_parts)) return as_messages(messages);
  Json joined = messages;
  Json single = messages;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (!has_parts(messages[i])) continue;
    std::string text;
    for (const Json& part : messages[i]["content"]) text += part["text"].get<std::string>();
    joined[i]["content"] = text;
    single[i]["content"] = Json::array({{{"type", "text"}, {"text", text}}});
  }
  const std::optional<std::string> from_parts = renderer.try_render(as_messages(single));
  const bool takes_parts = from_parts && from_parts == renderer.try_render(as_messages(joined));
  return as_messages(takes_parts ? messages : joined);
}

// Where each token starts, and then the text's size. Empty if the tokens do not spell the text,
// which happens if the tokenizer normalises it, adds a space or lacks a character.
std::vector<size_t> token_offsets(const Vocabulary& vocabulary, const std::vector<int32_t>& tokens,
                                  std::string_view text) {
  std::vector<size_t> offsets{0};
  for (const int32_t token : tokens) {
    const std::string& bytes = vocabulary.tokens[token];
    if (!text.substr(offsets.back()).starts_with(bytes)) return {};
    offsets.push_back(offsets.back() + bytes.size());
  }
  if (offsets.back() != text.size()) return {};
  return offsets;
}

}  // namespace

struct ConversationEncoder::State {
  State(SharedTokenizer shared, const std::string& date)
      : tokenizer(std::move(shared)),
        chat_template(*tokenizer, date),
        added(*tokenizer),
        encoder(tokenizer),
        takes_tool_calls(chat_template.mentions("tool_calls")) {}

  // The text is tokenized whole. A token is trained if any of it is, as with an answer's first word
  // and the space before it.
  Example tokenize(const MarkedText& marked, Renderer& renderer) {
    const std::string_view text = marked.text;
    Example example;
    std::vector<int32_t>& tokens = example.tokens;
    const int64_t unknown_before = encoder.unknown_bytes();
    encoder.encode_part(text, tokens);
    unknown_bytes += encoder.unknown_bytes() - unknown_before;
    const std::vector<size_t> offsets = token_offsets(tokenizer->vocabulary(), tokens, text);

    // The tokens that end by `offset`, and with `rounds_up` also one that lies across it.
    const auto count_tokens = [&](size_t offset, bool rounds_up) -> int64_t {
      if (!offsets.empty()) {
        return rounds_up ? std::ranges::lower_bound(offsets, offset) - offsets.begin()
                         : std::ranges::upper_bound(offsets, offset) - offsets.begin() - 1;
      }
      renderer.spend(offset / 4);
      std::vector<int32_t> before;
      encoder.encode_part(text.substr(0, offset), before);
      const auto [own, other] = std::ranges::mismatch(tokens, before);
      const bool lies_across = own != tokens.end() && other != before.end();
      return own - tokens.begin() + (rounds_up && lies_across ? 1 : 0);
    };
    example.is_trained.resize(tokens.size());
    for (const auto [start, end] : marked.trained) {
      if (start == end) continue;
      const int64_t last = count_tokens(end, true);
      for (int64_t i = count_tokens(start, false); i < last; ++i) example.is_trained[i] = 1;
    }
    return example;
  }

  Example encode(const Completion& row) {
    Renderer renderer(chat_template);
    const std::string text = row.prompt + row.completion;
    Example example = tokenize({text, {{row.prompt.size(), text.size()}}}, renderer);
    auto& [tokens, is_trained] = example;
    const int32_t end = tokenizer->end_of_text();
    if (tokens.empty() || tokens.back() != end || is_trained.back() == 0) {
      tokens.push_back(end);
      is_trained.push_back(1);
    }
    // A prompt that was rendered elsewhere may have its BOS already.
    const std::vector<int32_t>& first = tokenizer->vocabulary().before;
    if (tokens.size() <= first.size() || !std::equal(first.begin(), first.end(), tokens.begin())) {
      tokens.insert(tokens.begin(), first.begin(), first.end());
      is_trained.insert(is_trained.begin(), first.size(), 0);
    }
    return example;
  }

  std::vector<Example> encode(const Conversation& row) {
    jinja::Namespace variables;
    for (const auto& [name, value] : row.variables.items())
      variables[name] = jinja::value_from_json(value);
    Renderer renderer(chat_template, std::move(variables));
    const jinja::List messages = messages_for(renderer, row.messages);
    std::vector<Example> examples;
    for (const MarkedText& marked : mark_answers(renderer, added, messages, row.first_trained))
      examples.push_back(tokenize(marked, renderer));
    if (examples.back().tokens.empty()) reject("the chat template writes nothing for this row");
    return examples;
  }

  SharedTokenizer tokenizer;
  ChatTemplate chat_template;
  AddedTokens added;
  Encoder encoder;
  bool takes_tool_calls;
  int64_t unknown_bytes = 0;
};

ConversationEncoder::ConversationEncoder(SharedTokenizer tokenizer, const std::string& date)
    : state_(std::make_unique<State>(std::move(tokenizer), date)) {}
ConversationEncoder::ConversationEncoder(ConversationEncoder&&) noexcept = default;
ConversationEncoder& ConversationEncoder::operator=(ConversationEncoder&&) noexcept = default;
ConversationEncoder::~ConversationEncoder() = default;

std::vector<Example> ConversationEncoder::encode(const Json& row, const std::string& where) try {
  if (const std::optional<Completion> completion = read_completion(row))
    return {state_->encode(*completion)};
  return state_->encode(read_conversation(row, state_->takes_tool_calls));
} catch (const InputError& error) {
  reject(where, ": ", error.what());
}

bool ConversationEncoder::uses_date() const {
  return state_->chat_template.mentions("strftime_now");
}

int64_t ConversationEncoder::unknown_bytes() const { return state_->unknown_bytes; }

}  // namespace conclave
