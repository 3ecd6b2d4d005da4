#include "core/tokenizer/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/tokenizer/pattern.h"
#include "core/util/error.h"

namespace conclave {
namespace {

std::string describe(int status) {
  std::array<PCRE2_UCHAR, 200> message{};
  pcre2_get_error_message(status, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

Splitter::Splitter(const std::string& pattern, std::string source, Syntax syntax)
    : source_(std::move(source)), syntax_(syntax) {
  const std::string text =
      syntax == Syntax::pcre2 ? untranslated_pattern(pattern) : translate_pattern(pattern, source_);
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
    pcre2_set_heap_limit(context, 1U << 19);  // in KiB
    return std::shared_ptr<pcre2_match_context>(context, pcre2_match_context_free);
  }();
  const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
  const uint32_t options = PCRE2_NO_UTF_CHECK | (syntax_ == Syntax::pcre2 ? PCRE2_NOTEMPTY : 0);
  const auto find = [&](size_t from) {
    const auto* code = static_cast<const pcre2_code*>(code_.get());
    const auto* subject = reinterpret_cast<PCRE2_SPTR>(text.data());
    // pcre2_jit_match skips checks that cost as much as matching a word. The JIT stack is too small
    // for a group that repeats thousands of times, so that case falls back to the interpreter.
    if (is_compiled_) {
      const int status =
          pcre2_jit_match(code, subject, text.size(), from, options, match.get(), limits.get());
      if (status != PCRE2_ERROR_JIT_STACKLIMIT) return status;
    }
    return pcre2_match(code, subject, text.size(), from, options | PCRE2_NO_JIT, match.get(),
                       limits.get());
  };
  size_t done = 0;
  for (size_t from = 0; from < text.size();) {
    const int status = find(from);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) reject(source_, ": the split pattern failed: ", describe(status));
    if (range[0] > done) pieces.push_back(text.substr(done, range[0] - done));
    from = done = range[1];
    if (range[1] > range[0]) {
      pieces.push_back(text.substr(range[0], range[1] - range[0]));
      continue;
    }
    // An empty match cuts the text too, and the search goes on from the next character.
    ++from;
    while (from < text.size() && (text[from] & 0xc0) == 0x80) ++from;
  }
  if (done < text.size()) pieces.push_back(text.substr(done));
}

}  // namespace conclave
