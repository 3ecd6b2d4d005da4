#pragma once

#include <optional>

#include "core/util/json.h"

namespace conclave {

// A row that the model is to answer.
struct PromptRow {
  // All but the tokens, for the cache of examples. The first line leaves out `where`.
  [[nodiscard]] std::string note() const {
    return concat(to_line({fields, answer ? Json(*answer) : Json(), end_token, end_text}), "\n",
                  where);
  }
  static PromptRow from_note(std::string_view note, std::vector<int32_t> tokens) {
    const size_t end = note.find('\n');
    const Json parts = Json::parse(note.substr(0, end));
    PromptRow row{std::move(tokens), std::string(note.substr(end + 1)), parts[0], {}, parts[2],
                  parts[3]};
    if (parts[1].is_string()) row.answer = parts[1];
    return row;
  }

  std::vector<int32_t> tokens;
  std::string where;
  Json fields;
  std::optional<std::string> answer;  // the reference
  // How its template ends an answer, as in Dialogue.
  int32_t end_token = -1;
  std::string end_text;
};

}  // namespace conclave
