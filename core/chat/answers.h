#pragma once

// Finds the assistant's answers in a rendered conversation. An answer is marked only where the text
// before it and the answer itself match, byte for byte, a rendering that ends with that answer.

#include "core/chat/answer_form.h"

namespace conclave {

// The bytes from `start` up to `end`.
struct Span {
  size_t start;
  size_t end;
};

struct MarkedText {
  std::string text;
  std::vector<Span> trained;
};

// Marks each answer from message `first_trained` on, in one of the texts. The last text is the
// whole conversation, and any others end with an answer that the whole does not hold.
std::vector<MarkedText> mark_answers(Renderer& renderer, const AddedTokens& added,
                                     const jinja::List& messages, size_t first_trained);

}  // namespace conclave
