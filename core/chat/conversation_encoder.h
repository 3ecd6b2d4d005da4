#pragma once

#include <memory>

#include "core/chat/prompt_row.h"
#include "core/tokenizer/tokenizer.h"
#include "core/util/json.h"

namespace conclave {

// One sequence to learn from. `is_trained[i]` says whether the loss covers predicting `tokens[i]`.
struct Example {
  std::vector<int32_t> tokens;
  std::vector<uint8_t> is_trained;
  std::string note;  // for a prompt: PromptRow::note
};

// Turns rows of fine-tuning data into tokens, through the tokenizer's chat template. Each thread
// needs its own.
class ConversationEncoder {
 public:
  // `date` is YYYY-MM-DD. A template's strftime_now gives that day's midnight.
  ConversationEncoder(SharedTokenizer tokenizer, const std::string& date);
  ConversationEncoder(ConversationEncoder&&) noexcept;
  ConversationEncoder& operator=(ConversationEncoder&&) noexcept;
  ~ConversationEncoder();

  // A row gives one example, unless the template writes an answer differently once the conversation
  // has gone on. Such an answer gets an example that ends with it, and the whole conversation comes
  // last. Each answer is trained once. A bad row, a text that the template would lose, or its
  // raise_exception, is an InputError that starts with `where`.
  std::vector<Example> encode(const Json& row, const std::string& where);

  // The chosen example and then the rejected one. Only what differs between them is trained.
  std::vector<Example> encode_pair(const Json& row, const std::string& where);
  // `original` is the row before its columns got our names.
  PromptRow encode_prompt(const Json& row, const Json& original, const std::string& where);

  // Whether the template can ask for the date.
  [[nodiscard]] bool uses_date() const;

  // How many of the bytes encoded so far had no token.
  [[nodiscard]] int64_t unknown_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace conclave
