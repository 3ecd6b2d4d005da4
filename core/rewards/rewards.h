#pragma once

#include <memory>
#include <span>

#include "core/chat/prompt_row.h"

namespace conclave {

// One way to score a completion. Any fault is an InputError, whose place the caller adds.
class Reward {
 public:
  virtual ~Reward() = default;

  // Refuses a row that it could score no completion of.
  virtual void check(const PromptRow& /*row*/) const {}
  [[nodiscard]] virtual double score(const PromptRow& row, const std::string& text,
                                     std::span<const int32_t> tokens) = 0;
  // Refuses the scores so far, if it turns out that they cannot be trusted. It takes no more.
  virtual void finish() {}
};

// The sum of some rewards: exact, number, pattern:REGEX or command:PROGRAM ARGUMENT…
class Rewards {
 public:
  // Starts any program. `key` names the setting in messages, and `timeout` is in seconds.
  Rewards(const std::vector<std::string>& names, const std::string& key, double timeout);

  // The errors of these two start with the row's place.
  void check(const PromptRow& row) const;
  [[nodiscard]] double score(const PromptRow& row, const std::string& text,
                             std::span<const int32_t> tokens);
  void finish();

 private:
  std::vector<std::unique_ptr<Reward>> terms_;
};

// The last number in a text, spelt so that equal numbers are equal texts: 1,250.50 is 1250.5.
std::optional<std::string> last_number(std::string_view text);

}  // namespace conclave
