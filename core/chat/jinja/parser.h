#pragma once

#include "core/chat/jinja/lexer.h"
#include "core/chat/jinja/syntax.h"

namespace conclave::jinja {

// Parses a template's statements. After a Fault, `line` is the line at fault.
Body parse(const std::vector<Token>& tokens, int& line);

}  // namespace conclave::jinja
