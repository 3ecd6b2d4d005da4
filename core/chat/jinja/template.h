#pragma once

#include "core/chat/jinja/evaluator.h"

namespace conclave::jinja {

// A template in the subset of Jinja that docs/conversations.md lists, with the settings that
// transformers gives it. It is immutable and thread-safe. Any fault is an InputError that has the
// form "`name`, line 3: the reason".
class Template {
 public:
  Template(std::string_view source, std::string name);

  [[nodiscard]] std::string render(const Inputs& inputs, Budget& budget) const;

 private:
  std::string name_;
  Body body_;
};

}  // namespace conclave::jinja
