#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace conclave {

// Cuts text at the edges of a regular expression's matches. Shared between threads.
class Splitter {
 public:
  // The tokenizers library's engine is Oniguruma. The same pattern can mean another thing to PCRE2.
  enum class Syntax : bool { oniguruma, pcre2 };

  // `pattern` is as a tokenizer.json has it. A bad one is an InputError that names `source`.
  Splitter(const std::string& pattern, std::string source, Syntax syntax = Syntax::oniguruma);

  // Appends the matches and the gaps between them, in order. `text` must be valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& pieces) const;

 private:
  std::shared_ptr<void> code_;
  std::string source_;
  Syntax syntax_;
  bool is_compiled_ = false;  // to machine code
};

}  // namespace conclave
