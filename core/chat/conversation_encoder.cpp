#include "core/chat/conversation_encoder.h"

#include "core/chat/answer_text.h"
#include "core/chat/answers.h"
#include "core/chat/jinja/strings.h"
#include "core/chat/lost_text.h"
#include "core/chat/row_shapes.h"
#include "core/chat/token_places.h"

namespace conclave {

struct ConversationEncoder::State {
  State(SharedTokenizer shared, const std::string& date)
      : tokenizer(std::move(shared)),
        chat_template(*tokenizer, date),
        added(*tokenizer),
        dialect(chat_template, added),
        encoder(tokenizer),
        takes_tool_calls(chat_template.mentions("tool_calls")) {}

  // The text is tokenized whole. A token is trained if any of it is, as with an answer's first word
  // and the space before it.
  Example tokenize(const MarkedText& marked, std::string_view hidden, Renderer& renderer) {
    Example example;
    std::vector<int32_t>& tokens = example.tokens;
    const int64_t unknown_before = encoder.unknown_bytes();
    encoder.encode_quoted(marked.text, hidden, tokens);
    unknown_bytes += encoder.unknown_bytes() - unknown_before;
    TokenPlaces places(tokenizer->vocabulary(), encoder, renderer, marked.text, hidden, tokens);
    example.is_trained.resize(tokens.size());
    for (const auto [start, end] : marked.trained) {
      if (start == end) continue;
      const int64_t last = places.count_tokens(end, true);
      for (int64_t i = places.count_tokens(start, false); i < last; ++i) example.is_trained[i] = 1;
    }
    return example;
  }

  Example encode(const Completion& row) {
    Renderer renderer(chat_template);
    const std::string text = row.prompt + row.completion;
    Example example = tokenize({text, {{row.prompt.size(), text.size()}}}, {}, renderer);
    auto& [tokens, is_trained, note] = example;
    const int32_t end = tokenizer->end_of_text();
    if (tokens.empty() || tokens.back() != end || is_trained.back() == 0) {
      tokens.push_back(end);
      is_trained.push_back(1);
    }
    add_first_tokens(tokens);
    is_trained.insert(is_trained.begin(), tokens.size() - is_trained.size(), 0);
    return example;
  }

  // A prompt that was rendered elsewhere may have its BOS already.
  void add_first_tokens(std::vector<int32_t>& tokens) const {
    const std::vector<int32_t>& first = tokenizer->vocabulary().before;
    if (tokens.size() <= first.size() || !std::equal(first.begin(), first.end(), tokens.begin()))
      tokens.insert(tokens.begin(), first.begin(), first.end());
  }

  std::vector<Example> encode(const Json& row) {
    if (const std::optional<Completion> completion = read_completion(row))
      return {encode(*completion)};
    return encode(read_conversation(row, takes_tool_calls));
  }

  PromptRow encode(const Asked& asked) {
    PromptRow row{.answer = asked.answer};
    const int64_t unknown_before = encoder.unknown_bytes();
    if (asked.text) {
      encoder.encode_part(*asked.text, row.tokens);
      add_first_tokens(row.tokens);
      if (row.tokens.empty()) row.tokens.push_back(tokenizer->end_of_text());
    } else {
      const Script script = dialect.translate(asked.conversation);
      Renderer renderer(chat_template, script.variables);
      const jinja::List messages = messages_of(script.turns);
      encoder.encode_quoted(renderer.render(messages, true), marker_break, row.tokens);
      if (row.tokens.empty()) reject("the chat template writes nothing for this row");
      expect_every_part(renderer, dialect, asked.conversation);
      const std::string end = find_answer_form(renderer, added, messages).end;
      row.end_token = added.id_of(end);
      if (row.end_token < 0 && !jinja::strip(end).empty()) row.end_text = end;
    }
    unknown_bytes += encoder.unknown_bytes() - unknown_before;
    return row;
  }

  std::vector<Example> encode(const Conversation& row) {
    const Script script = dialect.translate(row);
    Renderer renderer(chat_template, script.variables);
    // A template may refuse its own markup in a message, which it cannot see once that is quoted.
    if (script.quotes_markers) renderer.render(messages_of(dialect.translate(row, false).turns));
    expect_every_part(renderer, dialect, row);
    std::vector<Example> examples;
    for (const MarkedText& marked : mark_answers(renderer, added, script.turns))
      examples.push_back(tokenize(marked, marker_break, renderer));
    if (examples.back().tokens.empty()) reject("the chat template writes nothing for this row");
    return examples;
  }

  SharedTokenizer tokenizer;
  ChatTemplate chat_template;
  AddedTokens added;
  Dialect dialect;
  Encoder encoder;
  bool takes_tool_calls;
  int64_t unknown_bytes = 0;
};

ConversationEncoder::ConversationEncoder(SharedTokenizer tokenizer, const std::string& date)
    : state_(std::make_unique<State>(std::move(tokenizer), date)) {}
ConversationEncoder::ConversationEncoder(ConversationEncoder&&) noexcept = default;
ConversationEncoder& ConversationEncoder::operator=(ConversationEncoder&&) noexcept = default;
ConversationEncoder::~ConversationEncoder() = default;

namespace {

template <class Read>
auto at_place(const std::string& where, Read read) try {
  return read();
} catch (const MissingTemplate& error) {
  throw MissingTemplate(concat(where, ": ", error.what()));
} catch (const InputError& error) {
  reject(where, ": ", error.what());
}

}  // namespace

std::vector<Example> ConversationEncoder::encode(const Json& row, const std::string& where) {
  return at_place(where, [&] { return state_->encode(row); });
}

std::vector<Example> ConversationEncoder::encode_pair(const Json& row, const std::string& where) {
  return at_place(where, [&] {
    std::vector<Example> pair;
    for (const Json& side : split_pair(row)) {
      std::vector<Example> examples = state_->encode(side);
      if (examples.size() > 1) {
        reject("the chat template rewrites an earlier answer within chosen or rejected. Keep only ",
               "the first answer in which they differ");
      }
      pair.push_back(std::move(examples[0]));
    }
    return pair;
  });
}

PromptRow ConversationEncoder::encode_prompt(const Json& row, const Json& original,
                                             const std::string& where) {
  PromptRow prompt =
      at_place(where, [&] { return state_->encode(read_prompt(row, state_->takes_tool_calls)); });
  prompt.where = where;
  prompt.fields = original;
  prompt.fields.update(row);
  return prompt;
}

bool ConversationEncoder::uses_date() const {
  return state_->chat_template.mentions("strftime_now");
}

int64_t ConversationEncoder::unknown_bytes() const { return state_->unknown_bytes; }

}  // namespace conclave
