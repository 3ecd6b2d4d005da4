#include "core/chat/row_shapes.h"

#include "core/chat/jinja/strings.h"
#include "core/chat/message_shapes.h"
#include "core/chat/row_fields.h"

namespace conclave {
namespace {

using namespace row_fields;

// Whether a value is a list, or a list of messages as JSON in a string.
bool holds_messages(const Json& value) {
  if (!value.is_string()) return value.is_array();
  const std::string_view text = jinja::strip(value.get_ref<const std::string&>());
  if (!text.starts_with('[') || !jinja::strip(text.substr(1)).starts_with('{')) return false;
  try {
    const Json list = unwrapped(value, "");
    return first_key(list[0], {"role", "from"}) && first_key(list[0], {"content", "value"});
  } catch (const InputError&) {
    return false;
  }
}

const char* list_key(const Json& row) {
  if (const char* key = first_key(row, {"messages", "conversations"})) return key;
  return holds_messages(field(row, "conversation")) ? "conversation" : nullptr;
}

bool has_prompt_and_completion(const Json& row) {
  return has(row, "prompt") && has(row, "completion");
}

const char* question_key(const Json& row) {
  if (has_prompt_and_completion(row)) return "prompt";
  return first_key(row, {"instruction", "question", "problem", "query", "prompt", "input"});
}

// A worked solution comes before the short answer that it ends with.
const char* answer_key(const Json& row) {
  if (has_prompt_and_completion(row)) return "completion";
  return first_key(row, {"output", "response", "completion", "solution", "answer"});
}

const char* rejected_key(const Json& row) {
  if (has(row, "chosen") && has(row, "rejected")) return "rejected";
  return first_key(row, {"rejected_response", "rejected_messages", "non_preferred_output"});
}

std::string system_text(const Json& row) {
  return optional_text(row, first_key(row, {"system", "system_prompt"}));
}

void expect_answers_to_imitate(const Json& row) {
  if (const char* key = rejected_key(row)) {
    reject("this row is a preference pair, with a chosen and a ", key, " answer, but ",
           "cross-entropy takes only answers to imitate. Train with train.objective: dpo, or write "
           "the ",
           "chosen ones as messages, or as prompt and completion, and remove ", key);
  }
  for (const char* key : {"label", "kto_tag"}) {
    const Json& label = field(row, key);
    const bool is_false = label == false || label == "false" || label == "False" ||
                          label == "FALSE" ||
                          ((label == 0 || label == "0") && has_prompt_and_completion(row));
    if (!is_false) continue;
    reject("this row is preference data whose ", key, " marks its answer as bad, but ",
           "cross-entropy would teach that answer. Leave out such rows");
  }
  for (const char* key : {"weight", "loss_weight"}) {
    const Json& weight = field(row, key);
    if (is_blank(weight) || weight == 1 || weight == true || weight == "1" || weight == "1.0")
      continue;
    reject("this row's ", key, " is ", to_line(weight).substr(0, 40),
           ", but all rows count alike. Leave out those of weight 0, and remove that field");
  }
  expect_only_text(row, "this row");
}

void add_history(const Json& row, std::vector<Message>& messages) {
  const Json history = unwrapped(field(row, "history"), "history");
  expect(history.is_null() || history.is_array(), history, "history", "a list of pairs");
  for (size_t i = 0; i < history.size(); ++i) {
    const std::string name = concat("history[", i, "]");
    if (!history[i].is_array() || history[i].size() != 2)
      reject(name, " must be a pair of an instruction and an answer");
    messages.push_back(plain_message("user", text_of(history[i][0], name + "[0]")));
    messages.push_back(plain_message("assistant", text_of(history[i][1], name + "[1]")));
  }
}

// The question, and then on new lines what it is about.
std::string question_text(const Json& row, std::string_view asked) {
  for (const char* key : {"choices", "options"}) {
    if (is_blank(field(row, key))) continue;
    reject("this row is a multiple-choice question, and its ", key, " would not reach the model. ",
           "Write them into its ", asked,
           " and remove that field, or score it with eval --choices");
  }
  std::string text = optional_text(row, std::string(asked).c_str());
  for (const char* key : {"input", "context", "passage"}) {
    const std::string more = key == asked ? "" : optional_text(row, key);
    // A prompt may have been put together from the other fields.
    if (more.empty() || (asked == "prompt" && jinja::find_text(text, more) != std::string::npos))
      continue;
    text += (text.empty() ? "" : "\n") + more;
  }
  return text;
}

void add_answer(const Json& row, bool takes_tool_calls, std::vector<Message>& messages) {
  const char* key = answer_key(row);
  if (!key) key = "output";
  if (holds_messages(field(row, key)))
    return read_messages(field(row, key), key, takes_tool_calls, messages);
  messages.push_back(plain_message("assistant", text_of(field(row, key), key)));
  Json rest = row;
  messages.back().reasoning = take_reasoning(rest, "this row");
}

// Among several messages, a row's context has no plain place, so one of them must have it.
void expect_context(const Json& row, const std::vector<Message>& messages) {
  if (!field(row, "context").is_string()) return;
  const std::string_view context = jinja::strip(row["context"].get_ref<const std::string&>());
  const auto holds_it = [&](const Message& message) {
    const Json& content = message.fields["content"];
    return content.is_string() &&
           jinja::find_text(content.get_ref<const std::string&>(), context) != std::string::npos;
  };
  if (!context.empty() && std::ranges::none_of(messages, holds_it))
    reject(
        "this row's context is in none of its messages. Write it into one, or remove that field");
}

Json read_variables(const Json& row) {
  const Json extras = unwrapped(field(row, "chat_template_kwargs"), "chat_template_kwargs");
  expect(extras.is_null() || extras.is_object(), extras, "chat_template_kwargs", "an object");
  Json variables = extras.is_null() ? Json::object() : without_nulls(extras);
  for (const char* key : {"tools", "functions", "documents"}) {
    const bool is_tools = key != std::string_view("documents");
    const Json given = has(row, key) ? field(row, key) : field(extras, key);
    const Json list = given.is_string() ? unwrapped(given, key) : without_nulls(given);
    variables.erase(key);
    if (list.is_null()) continue;
    expect(list.is_array(), list, key, "a list");
    for (size_t i = 0; i < list.size(); ++i) {
      const std::string name = concat(key, "[", i, "]");
      const Json item = unwrapped(list[i], name);
      expect(item.is_object(), item, name, "an object");
      variables[is_tools ? "tools" : key].push_back(is_tools ? wrapped_tool(item) : item);
    }
  }
  return variables;
}

void erase_keys(Json& row, Keys keys) {
  for (const char* key : keys) row.erase(key);
}

void erase_answers(Json& row) {
  erase_keys(row, {"output", "response", "completion", "solution", "answer", "chosen", "rejected",
                   "rejected_response", "rejected_messages", "non_preferred_output",
                   "preferred_output", "label", "kto_tag"});
}

Json as_answer(const Json& value, const char* name) {
  if (value.is_object()) return Json::array({value});
  return holds_messages(value) ? unwrapped(value, name) : Json(text_of(value, name));
}

bool is_from_assistant(const Json& message) {
  std::vector<Message> read;
  read_messages(Json::array({message}), "chosen", true, read);
  return read.empty() || read[0].is_answer();
}

// Takes what both sides start with out of them. Each keeps at least its last message, or any space
// before the first letter that differs.
Json take_common_start(std::array<Json, 2>& sides) {
  if (sides[0].is_string()) {
    const std::array<std::string, 2> texts{sides[0], sides[1]};
    size_t size = std::ranges::mismatch(texts[0], texts[1]).in1 - texts[0].begin();
    while (size > 0 && (texts[0][size] & 0xc0) == 0x80) --size;
    if (size > 0 && texts[0][size - 1] == ' ') --size;
    sides = {texts[0].substr(size), texts[1].substr(size)};
    return texts[0].substr(0, size);
  }
  Json common = Json::array();
  while (sides[0].size() > 1 && sides[1].size() > 1 && sides[0][0] == sides[1][0]) {
    common.push_back(sides[0][0]);
    for (Json& side : sides) side.erase(0);
  }
  return common;
}

}  // namespace

bool has_prompt_fields(const Json& row) { return list_key(row) || question_key(row); }

std::array<Json, 2> split_pair(const Json& row) {
  if (!has(row, "chosen") || !has(row, "rejected"))
    reject("DPO needs a row with chosen and rejected. data.columns names other fields");
  std::array sides{as_answer(row["chosen"], "chosen"), as_answer(row["rejected"], "rejected")};
  if (sides[0].is_string() != sides[1].is_string())
    reject("chosen and rejected must both be texts, or both be messages");
  if (sides[0].empty() || sides[1].empty()) reject("chosen and rejected must each have a message");

  Json asked = row;
  erase_answers(asked);
  const bool repeats_prompt = sides[0].is_array() && !is_from_assistant(sides[0][0]);
  const char* list = list_key(asked);
  if (repeats_prompt || list || !question_key(asked)) {
    Json prompt = list && !repeats_prompt ? asked[list] : take_common_start(sides);
    if (repeats_prompt && holds_messages(field(asked, "prompt"))) {
      const Json given = unwrapped(asked["prompt"], "prompt");
      if (std::ranges::mismatch(given, prompt).in1 != given.end())
        prompt.insert(prompt.begin(), given.begin(), given.end());
    }
    if (is_blank(prompt))
      reject("this row has no prompt, and chosen and rejected start differently");
    erase_keys(asked, {"messages", "conversations", "conversation"});
    asked["prompt"] = prompt;
  }
  std::array rows{asked, asked};
  for (size_t i = 0; i < rows.size(); ++i) rows[i]["completion"] = sides[i];
  return rows;
}

// The row is read as one to imitate, whose answer is then taken off.
Asked read_prompt(const Json& row, bool takes_tool_calls) {
  if (!has_prompt_fields(row)) {
    reject(
        "a row needs prompt, messages, question or instruction. data.columns or --columns names ",
        "other fields");
  }
  Asked result;
  const char* key = has(row, "answer") ? "answer" : answer_key(row);
  Json answer = key ? row[key] : Json();
  if (answer.is_array() && !answer.empty()) answer = Json(field(answer.back(), "content"));
  if (answer.is_string() || answer.is_number()) result.answer = text_of(answer, key);

  Json asked = row;
  erase_answers(asked);
  if (!list_key(asked)) asked["completion"] = "";
  if (const std::optional<Completion> plain = read_completion(asked)) {
    result.text = plain->prompt;
    return result;
  }
  result.conversation = read_conversation(asked, takes_tool_calls);
  std::vector<Message>& messages = result.conversation.messages;
  if (messages.back().is_answer()) {
    const Json& content = messages.back().fields["content"];
    if (list_key(asked) && content.is_string()) result.answer = content;
    messages.pop_back();
  }
  if (messages.empty()) reject("this conversation has nothing before its answer");
  return result;
}

bool has_conversation_fields(const Json& row) {
  return list_key(row) || has(row, "instruction") || (question_key(row) && answer_key(row)) ||
         rejected_key(row);
}

std::optional<Completion> read_completion(const Json& row) {
  if (list_key(row) || !has_prompt_and_completion(row) || holds_messages(row["prompt"]) ||
      holds_messages(row["completion"]))
    return std::nullopt;
  expect_answers_to_imitate(row);
  Completion result{text_of(row["prompt"], "prompt"), text_of(row["completion"], "completion")};
  // What the prompt does not hold already needs a template to place it.
  for (const std::string& text : {system_text(row), optional_text(row, "input"),
                                  optional_text(row, "context"), optional_text(row, "passage")}) {
    if (!text.empty() && jinja::find_text(result.prompt, text) == std::string::npos)
      return std::nullopt;
  }
  for (const char* key : {"tools", "functions", "documents", "history", "reasoning_content",
                          "thinking", "reasoning"}) {
    const Json& value = field(row, key);
    if (!is_blank(value) && !value.is_boolean() && value != "[]") return std::nullopt;
  }
  return result;
}

Conversation read_conversation(const Json& row, bool takes_tool_calls) {
  expect_answers_to_imitate(row);
  Conversation result;
  std::vector<Message>& messages = result.messages;
  if (const char* key = list_key(row)) {
    read_messages(row[key], key, takes_tool_calls, messages);
    if (messages.empty()) reject("this conversation has no messages");
    if (!messages.back().is_answer() && answer_key(row) && !is_blank(row[answer_key(row)]))
      add_answer(row, takes_tool_calls, messages);
  } else if (has_conversation_fields(row)) {
    add_history(row, messages);
    const char* asked = question_key(row);
    if (holds_messages(row[asked])) {
      read_messages(row[asked], asked, takes_tool_calls, messages);
      for (Message& message : messages) message.is_trained = false;
    } else {
      messages.push_back(plain_message("user", question_text(row, asked)));
    }
    add_answer(row, takes_tool_calls, messages);
    if (messages.empty()) reject("this conversation has no messages");
  } else {
    reject("a row needs messages, conversations, prompt with completion, instruction with output, ",
           "or question with answer. data.columns names other fields");
  }
  const std::string system = system_text(row);
  if (!system.empty() && !(messages[0].is_instruction() && messages[0].fields["content"] == system))
    messages.insert(messages.begin(), plain_message("system", system));
  expect_context(row, messages);
  for (size_t i = 0; i < messages.size(); ++i) messages[i].number = i + 1;
  result.variables = read_variables(row);
  return result;
}

}  // namespace conclave
