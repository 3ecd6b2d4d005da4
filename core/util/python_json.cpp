#include "core/util/python_json.h"

#include <algorithm>
#include <array>

namespace conclave {

std::string without_bare_floats(std::string_view text) {
  constexpr std::array<std::string_view, 3> words{"Infinity", "-Infinity", "NaN"};
  std::string json;
  for (bool in_string = false; !text.empty();) {
    const auto* word = std::ranges::find_if(
        words, [&](std::string_view one) { return !in_string && text.starts_with(one); });
    if (word != words.end()) {
      json.append(R"({"__float__": ")").append(*word).append("\"}");
      text.remove_prefix(word->size());
      continue;
    }
    if (text[0] == '"') in_string = !in_string;
    const std::string_view taken = text.substr(0, text[0] == '\\' ? 2 : 1);
    json += taken;
    text.remove_prefix(taken.size());
  }
  return json;
}

}  // namespace conclave
