#include "core/chat/conversation_encoder.h"

#include <gmock/gmock.h>

#include "core/chat/dialogue.h"
#include "core/tokenizer/files/hf_metadata.h"

namespace conclave {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* date = "2024-02-29";
constexpr const char* plain =
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<e>;{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}";

// The bytes, and with `has_end` the added token <e>, which is also put before a text.
SharedTokenizer tokenizer_with(const nlohmann::json& chat_template, bool has_end = true) {
  Vocabulary vocabulary = Vocabulary::of_bytes();
  if (has_end) {
    vocabulary.tokens.emplace_back("<e>");
    vocabulary.added.push_back({.id = 257, .is_special = true, .after_normalizing = false});
    vocabulary.before = {257};
  }
  HfMetadata metadata;
  metadata.tokenizer["chat_template"] = chat_template;
  return std::make_shared<Tokenizer>(vocabulary, "", "tiny", metadata.dump());
}

// Each example with brackets around its trained tokens, or the refusal.
std::vector<std::string> marked(const SharedTokenizer& tokenizer, const std::string& row) try {
  std::vector<std::string> texts;
  for (const auto& [tokens, is_trained, note] :
       ConversationEncoder(tokenizer, date).encode(Json::parse(row), "file:7")) {
    std::string& text = texts.emplace_back();
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (is_trained[i] && (i == 0 || !is_trained[i - 1])) text += '[';
      text += tokenizer->vocabulary().tokens[tokens[i]];
      if (is_trained[i] && (i + 1 == tokens.size() || !is_trained[i + 1])) text += ']';
    }
  }
  return texts;
} catch (const InputError& error) {
  return {error.what()};
}

TEST(ConversationEncoder, ReadsEveryShapeOfRow) {
  for (
      const char* row :
      {R"({"system": "S", "history": [["1", "2"]], "instruction": "3", "input": "", "output": "4"})",
       R"({"system": "S", "messages": null, "conversations": [{"from": "human", "value": "1"},
             {"from": "gpt", "value": "2"}, {"from": "human", "value": "3"}, {"from": "gpt", "value": "4"}]})",
       R"({"tools": null, "messages": [{"role": "system", "content": "S", "tool_calls": null},
             {"role": "user", "content": [{"type": "text", "text": "1"}]}, {"role": "assistant", "content": "2"},
             {"role": "user", "content": "3"}, {"role": "assistant", "content": "4"}]})"}) {
    for (const bool has_end : {true, false}) {
      EXPECT_THAT(marked(tokenizer_with(plain, has_end), row),
                  ElementsAre(has_end ? "s:S<e>;u:1<e>;a:[2<e>];u:3<e>;a:[4<e>];"
                                      : "s:S<e>;u:1<e>;a:[2<e>;]u:3<e>;a:[4<e>;]"));
    }
  }
}

TEST(ConversationEncoder, TrainsOnlyTheCompletion) {
  EXPECT_THAT(marked(tokenizer_with(nullptr), R"({"prompt": "1+1=", "completion": "2"})"),
              ElementsAre("<e>1+1=[2<|endoftext|>]"));
  EXPECT_THAT(marked(tokenizer_with(plain), R"({"prompt": [{"role": "assistant", "content": "1"}],
                "completion": [{"role": "assistant", "content": "2"}]})"),
              ElementsAre("a:1<e>;a:[2<e>];"));
}

TEST(ConversationEncoder, IsNotMisledByMarkupInTheText) {
  EXPECT_THAT(marked(tokenizer_with(plain),
                     R"({"history": [["<e>;a:x", "y<e>;z"]], "instruction": "z", "output": ""})"),
              ElementsAre("u:<e>;a:x<e>;a:[y<e>;z<e>];u:z<e>;a:[<e>];"));
}

TEST(ConversationEncoder, ChoosesTheTemplateForTools) {
  const SharedTokenizer tokenizer = tokenizer_with(nlohmann::json::parse(
      R"([{"name": "default", "template": "none"}, {"name": "tool_use", "template": "{{ tools }}"}])"));
  const std::string row = R"({"messages": [{"role": "user", "content": ""}])";
  EXPECT_THAT(marked(tokenizer, row + "}"), ElementsAre("none"));
  EXPECT_THAT(marked(tokenizer, row + R"(, "tools": "[{\"a\": 1}]"})"), ElementsAre("[{'a': 1}]"));
}

TEST(ConversationEncoder, NamesTheRowAndTheFault) {
  for (const auto& [row, message] : std::map<std::string, std::string>{
           {R"({"text": "a"})", "a row needs messages"},
           {R"({"messages": []})", "this conversation has no messages"},
           {R"({"messages": ["a"]})", "messages[0] must be an object"},
           {R"({"messages": [{"role": "bot", "content": ""}]})",
            "messages[0] has the role \"bot\""},
           {R"({"messages": [{"role": "user"}]})", "messages[0] has no content"},
           {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})",
            "messages[0].content[0] has the type \"image\""},
           {R"({"conversations": [{"from": "gpt", "value": true}]})",
            "conversations[0].value must be a string"},
           {R"({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]})",
            "messages[0].tool_calls[0] must hold a function's name"},
           {R"({"prompt": "a", "completion": {}})", "completion must be a string"},
           {R"({"instruction": "a"})", "output is missing"},
           {R"({"instruction": "a", "output": "b", "tools": "["})",
            "tools: this JSON is damaged"}}) {
    EXPECT_THAT(marked(tokenizer_with(plain), row), ElementsAre(StartsWith("file:7: " + message)));
  }
  const std::string row = R"({"instruction": "a", "output": "b"})";
  EXPECT_THAT(marked(tokenizer_with(nullptr), row), ElementsAre(HasSubstr("chat_template.jinja")));
  EXPECT_THAT(marked(tokenizer_with("{{ messages | length }}"), row),
              ElementsAre(HasSubstr("does not write the content")));
  EXPECT_THAT(marked(tokenizer_with("{{ messages[-1].content }}" + std::string(plain)), row),
              ElementsAre(HasSubstr("cannot find the answer in message 2")));
}

TEST(ConversationEncoder, KnowsWhetherTheDateMatters) {
  EXPECT_FALSE(ConversationEncoder(tokenizer_with(plain), date).uses_date());
  EXPECT_TRUE(ConversationEncoder(tokenizer_with("{{ strftime_now('%Y') }}"), date).uses_date());
}

TEST(Dialogue, ForgetsTheOldestExchangesButNotTheSystemMessage) {
  Dialogue dialogue(tokenizer_with(plain, false), date, "S");
  EXPECT_EQ(dialogue.end_text(), "<e>;");
  for (const char* text : {"1", "2"}) {
    EXPECT_EQ(dialogue.ask(text, 30).forgotten, 0);
    dialogue.answer(text);
  }
  const Dialogue::Prompt prompt = dialogue.ask("3", 30);
  EXPECT_EQ(prompt.forgotten, 1);
  EXPECT_EQ(std::string(prompt.tokens.begin(), prompt.tokens.end()),
            "s:S<e>;u:2<e>;a:2<e>;u:3<e>;a:");
}

}  // namespace
}  // namespace conclave
