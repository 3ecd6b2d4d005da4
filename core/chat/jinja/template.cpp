#include "core/chat/jinja/template.h"

#include "core/chat/jinja/parser.h"
#include "core/tokenizer/unicode.h"

namespace conclave::jinja {

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  if (source.size() > largest_source) reject(name_, " is larger than ", as_bytes(largest_source));
  if (find_invalid_utf8(source) != std::string::npos) reject(name_, " is not UTF-8");
  int line = 1;
  try {
    const std::vector<Token> tokens = tokenize(source, line);
    body_ = parse(tokens, line);
  } catch (const Fault& fault) {
    reject(name_, ", line ", line, ": ", fault.what());
  }
}

std::string Template::render(const Inputs& inputs, Budget& budget) const {
  int line = 1;
  try {
    return evaluate(body_, inputs, budget, line);
  } catch (const Fault& fault) {
    reject(name_, ", line ", line, ": ", std::string_view(fault.what()).substr(0, 1000));
  }
}

}  // namespace conclave::jinja
