#include "core/tokenizer/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/util/error.h"

namespace conclave {
namespace {

// PCRE2's \s also takes U+180E, which is not white space to Unicode or to the tokenizers library.
std::string with_unicode_spaces(const std::string& pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string item = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    i += item.size() - 1;
  }
  return result;
}

std::string describe(int status) {
  std::array<PCRE2_UCHAR, 200> message{};
  pcre2_get_error_message(status, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

Splitter::Splitter(const std::string& pattern, std::string source, Syntax syntax)
    : source_(std::move(source)), syntax_(syntax) {
  const std::string text = with_unicode_spaces(pattern);
  int status = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &status, &offset, nullptr);
  if (!code) reject(source_, ": cannot use the split pattern ", pattern, ": ", describe(status));
  code_ = {code, pcre2_code_free};
  is_compiled_ = pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0;
}

void Splitter::split(std::string_view text, std::vector<std::string_view>& pieces) const {
  thread_local const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                             pcre2_match_data_free);
  // The default limit on backtracking is too low for a very long run of spaces.
  thread_local const std::shared_ptr<pcre2_match_context> limits = [] {
    pcre2_match_context* context = pcre2_match_context_create(nullptr);
    pcre2_set_match_limit(context, 1U << 28);
    return std::shared_ptr<pcre2_match_context>(context, pcre2_match_context_free);
  }();
  const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
  // The compiled form's own entry skips checks that cost as much as matching a word does.
  const auto find = is_compiled_ ? pcre2_jit_match : pcre2_match;
  size_t done = 0;
  while (done < text.size()) {
    const int status =
        find(static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()),
             text.size(), done, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), limits.get());
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) reject(source_, ": the split pattern failed: ", describe(status));
    if (range[0] > done) pieces.push_back(text.substr(done, range[0] - done));
    pieces.push_back(text.substr(range[0], range[1] - range[0]));
    done = range[1];
  }
  if (done < text.size()) pieces.push_back(text.substr(done));
}

}  // namespace conclave
