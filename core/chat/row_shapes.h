#pragma once

// Reads the shapes of row that docs/conversations.md lists. A null field counts as absent. A bad
// row is an InputError that names the field, and leaves the row's place to the caller.

#include <array>
#include <optional>

#include "core/chat/conversation.h"

namespace conclave {

// A text that needs no template.
struct Completion {
  std::string prompt;
  std::string completion;
};

// Whether a row has the fields of any shape that is not plain text, also of one that is refused.
bool has_conversation_fields(const Json& row);

// Whether it has a prompt or a question, with or without an answer.
bool has_prompt_fields(const Json& row);

// A preference pair as two rows, the chosen one first, of which only the answers differ.
std::array<Json, 2> split_pair(const Json& row);

// A row that asks for an answer: a text that needs no template, or else messages.
struct Asked {
  std::optional<std::string> text;
  Conversation conversation;
  std::optional<std::string> answer;  // the reference
};
Asked read_prompt(const Json& row, bool takes_tool_calls);

// Returns nothing for a row of another shape.
std::optional<Completion> read_completion(const Json& row);

// A message with the role of a call becomes `tool_calls`, or stays text for a template that takes
// none.
Conversation read_conversation(const Json& row, bool takes_tool_calls);

}  // namespace conclave
