#pragma once

// A tokenizer.json's split patterns are for Oniguruma. We run them on PCRE2, which compiles them to
// machine code but gives some of the same syntax another meaning.

#include <string>

namespace conclave {

// A pattern with which PCRE2 finds what Oniguruma finds with this one. A construct that has no
// translation is an InputError that names it and `source`.
std::string translate_pattern(const std::string& pattern, const std::string& source);

// The pattern as version 1 of the tokenizer gave it to PCRE2. A translation is spelt the same
// wherever the engines agree.
std::string untranslated_pattern(const std::string& pattern);

}  // namespace conclave
