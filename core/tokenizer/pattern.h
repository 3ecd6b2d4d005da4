#pragma once

// The split patterns in a tokenizer.json are Oniguruma regular expressions. Conclave runs them on
// PCRE2, which has a JIT compiler but gives some of the same syntax a different meaning.

#include <string>

namespace conclave {

// Translates an Oniguruma pattern into a PCRE2 pattern with the same matches. A construct that has
// no translation is an InputError that names the construct and `source`.
std::string translate_pattern(const std::string& pattern, const std::string& source);

// The pattern as tokenizer version 1 passed it to PCRE2, with only \s and \S replaced.
// translate_pattern gives the same text wherever the two engines agree.
std::string untranslated_pattern(const std::string& pattern);

}  // namespace conclave
