#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace conclave {

// A pre-tokenizer that cuts text at the edges of a regular expression's matches. Thread-safe.
class Splitter {
 public:
  // The dialect of the pattern. Hugging Face's tokenizers library uses Oniguruma.
  enum class Syntax : bool { oniguruma, pcre2 };

  // `pattern` comes from a tokenizer.json. A bad pattern is an InputError that names `source`.
  Splitter(const std::string& pattern, std::string source, Syntax syntax = Syntax::oniguruma);

  // Appends the matches and the gaps between them, in order. `text` must be valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& pieces) const;

 private:
  std::shared_ptr<void> code_;
  std::string source_;
  Syntax syntax_;
  bool is_compiled_ = false;  // whether JIT compilation succeeded
};

}  // namespace conclave
