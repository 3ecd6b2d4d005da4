#include "core/chat/answers.h"

#include <algorithm>

#include "core/chat/jinja/strings.h"

namespace conclave {
namespace {

// A conversation that is rendered up to one answer.
struct Answer {
  std::string text;
  Span span;
};

jinja::Value message_field(const jinja::Value& message, std::string_view key) {
  for (const auto& [name, value] : *message.dict()) {
    if (*name.text() == key) return value;
  }
  return {};
}

bool is_answer(const jinja::Value& message) {
  return *message_field(message, "role").text() == "assistant";
}

size_t common_size(std::string_view left, std::string_view right) {
  return std::ranges::mismatch(left, right).in1 - left.begin();
}

// Returns npos if the start cannot be found.
size_t find_start(Renderer& renderer, const jinja::List& history, std::string_view text) {
  const std::optional<std::string> prompt = renderer.try_render(history, true);
  if (prompt && !history.empty() && text.starts_with(*prompt)) return prompt->size();
  // The prompt has something that the history lacks, such as <think>. The answer then starts where
  // the text departs from one with another answer, provided that both are past the history.
  const std::optional<Probe> probe = probe_answer(renderer, history);
  if (!probe) return std::string::npos;
  const size_t shared = common_size(text, probe->text);
  if (shared >= probe->content) return probe->content;
  const std::optional<std::string> plain = renderer.try_render(history);
  return plain && probe->text.starts_with(*plain) && shared >= plain->size() ? shared
                                                                             : std::string::npos;
}

Answer render_answer(Renderer& renderer, const AnswerForm& form, const jinja::List& messages,
                     size_t index) {
  jinja::List history(messages.begin(), messages.begin() + static_cast<int64_t>(index) + 1);
  std::string text = renderer.render(history);
  history.pop_back();
  const size_t start = find_start(renderer, history, text);
  if (form.ends_with_next_role)
    text +=
        message_field(messages[index], "tool_calls").is_true() ? form.end_before_tool : form.end;
  const size_t end =
      text.ends_with(form.tail) ? text.size() - form.tail.size() : jinja::strip_right(text).size();
  if (start > end) {
    reject("cannot find the answer in message ", index + 1,
           ": the chat template writes the messages before it differently for each answer");
  }
  return {std::move(text), {start, end}};
}

// Looks for the answer in a longer conversation. There it may lack the form's opening, and may end
// with another token. Any other difference, such as dropped thinking, means that it is not there.
std::optional<Span> find_in(std::string_view longer, const Answer& answer, const AnswerForm& form,
                            const AddedTokens& added) {
  const auto [start, end] = answer.span;
  const std::string_view text = answer.text;
  if (!longer.starts_with(text.substr(0, start))) return std::nullopt;
  const std::string_view rest = longer.substr(start);
  const std::string_view whole = text.substr(start, end - start);
  const std::string_view bare =
      whole.substr(whole.starts_with(form.opening) ? form.opening.size() : 0);
  for (std::string_view body : {whole, bare}) {
    if (rest.starts_with(body)) return Span{start, start + body.size()};
    if (added.id_of(form.end) < 0 || !body.ends_with(form.end)) continue;
    body.remove_suffix(form.end.size());
    if (!rest.starts_with(body)) continue;
    const std::string_view token = added.at_start_of(rest.substr(body.size()));
    // An empty answer would match any turn that starts with an added token.
    if (!token.empty() && (!body.empty() || added.is_stop(token)))
      return Span{start, start + body.size() + token.size()};
  }
  return std::nullopt;
}

}  // namespace

std::vector<MarkedText> mark_answers(Renderer& renderer, const AddedTokens& added,
                                     const jinja::List& messages, size_t first_trained) {
  std::vector<MarkedText> texts{{renderer.render(messages), {}}};
  const auto first = std::find_if(messages.begin() + static_cast<int64_t>(first_trained),
                                  messages.end(), is_answer);
  if (first == messages.end()) return texts;
  const AnswerForm form = find_answer_form(renderer, added, {messages.begin(), first});
  // Going backwards lets the answers of one tool loop share the text that ends with their last.
  for (size_t index = messages.size(); index-- > first_trained;) {
    if (!is_answer(messages[index])) continue;
    Answer answer = render_answer(renderer, form, messages, index);
    if (index + 1 == messages.size()) {
      texts[0] = {std::move(answer.text), {answer.span}};
    } else if (const auto in_whole = find_in(texts[0].text, answer, form, added)) {
      texts[0].trained.push_back(*in_whole);
    } else if (const auto in_latest = find_in(texts.back().text, answer, form, added)) {
      texts.back().trained.push_back(*in_latest);
    } else {
      renderer.spend(4 * answer.text.size());  // which bounds the memory of the row's tokens
      texts.push_back({std::move(answer.text), {answer.span}});
    }
  }
  std::ranges::reverse(texts);
  return texts;
}

}  // namespace conclave
