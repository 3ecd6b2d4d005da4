#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace conclave {

// Documents end to end, with no padding. None of them sees another.
struct Documents {
  std::vector<int32_t> inputs;
  std::vector<int32_t> targets;  // -1 where the loss leaves a token out
  std::vector<int64_t> lengths;
  std::vector<std::string_view> notes;  // for prompts: each one's row, as Example::note has it
};

struct TokenCounts {
  int64_t inputs = 0;
  int64_t trained = 0;    // the inputs that have a target
  int64_t documents = 0;  // counted only for conversations

  TokenCounts& operator+=(const TokenCounts& other) {
    inputs += other.inputs;
    trained += other.trained;
    documents += other.documents;
    return *this;
  }
};

// An endless list of training sequences of at most T tokens. What is at an index depends on nothing
// but that index, so any rank can read any part, from any thread. Each method takes the sequences
// [first, first + count).
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Whether a sequence may be shorter than T, hold several documents or have tokens with no target.
  // If so it is read with `read_documents`, and otherwise with `read`.
  [[nodiscard]] virtual bool is_ragged() const = 0;

  // Writes to `inputs` and `targets`, each [count, T].
  virtual void read(int64_t first, int64_t count, int32_t* inputs, int32_t* targets) const = 0;
  [[nodiscard]] virtual Documents read_documents(int64_t first, int64_t count) const = 0;

  // It reads no tokens, so every rank can count a whole step.
  [[nodiscard]] virtual TokenCounts count_tokens(int64_t first, int64_t count) const = 0;
};

}  // namespace conclave
