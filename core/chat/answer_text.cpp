#include "core/chat/answer_text.h"

#include "core/chat/jinja/strings.h"
#include "core/chat/lost_text.h"

namespace conclave {
namespace {

// A text that has the answer from `start` on.
struct Started {
  std::string text;
  size_t start;
};

// What switches thinking on, unless the row itself has set the switch.
jinja::Namespace thinking_switches(const Renderer& renderer) {
  jinja::Namespace switches;
  for (const char* name : {"thinking", "enable_thinking"}) {
    if (renderer.has_variable(name)) return {};
    switches[name] = true;
  }
  return switches;
}

std::optional<std::string> thinking_prompt(Renderer& renderer, const jinja::List& history) {
  return renderer.try_render(history, true, thinking_switches(renderer));
}

// Whether `extra`, the end of a generation prompt, is an empty thought that keeps thinking off.
bool is_empty_thought(Renderer& renderer, const jinja::List& history, std::string_view extra) {
  const std::optional<std::string> thinking =
      renderer.try_render(history, true, {{"enable_thinking", true}});
  return thinking && !thinking->ends_with(extra);
}

// Puts an answer whose reasoning the template would drop after the generation prompt, as it is.
std::optional<Started> write_as_given(Renderer& renderer, jinja::List history, const Turn& answer) {
  const std::optional<std::string> prompt = thinking_prompt(renderer, history);
  if (!prompt) return std::nullopt;
  const std::string_view trimmed = jinja::strip_right(*prompt);
  if (trimmed.ends_with(think_closing)) {
    reject("message ", answer.number, " has reasoning, but the generation prompt switches that ",
           "off. Remove the reasoning, or change chat_template_kwargs");
  }
  std::string_view content = answer.content;
  if (trimmed.ends_with(think_opening) && jinja::strip_left(content).starts_with(think_opening)) {
    content = jinja::strip_left(content).substr(think_opening.size());
    const std::string_view space = std::string_view(*prompt).substr(trimmed.size());
    if (content.starts_with(space)) content.remove_prefix(space.size());
  }
  // Its calls and its end are the template's. One that takes calls only without text gets none.
  jinja::Dict fields = *answer.message.dict();
  auto& given = std::ranges::find_if(fields, [](const auto& entry) {
                  return *entry.first.text() == "content";
                })->second;
  const bool is_only_calls = given.is_none();
  if (!is_only_calls) given = made_up_answer;
  const std::optional<Probe> probe = is_only_calls ? probe_answer(renderer, history) : std::nullopt;
  history.emplace_back(std::move(fields));
  const std::string text = renderer.render(history);
  size_t rest = text.rfind(made_up_answer);
  if (rest != std::string::npos) rest += made_up_answer.size();
  if (probe && text.starts_with(probe->text.substr(0, probe->content))) rest = probe->content;
  if (rest == std::string::npos) return std::nullopt;
  return Started{concat(*prompt, content, text.substr(rest)), prompt->size()};
}

std::optional<Started> find_start(Renderer& renderer, const AnswerForm& form,
                                  std::span<const Turn> turns) {
  const Turn& answer = turns.back();
  const jinja::List history = messages_of(turns.first(turns.size() - 1));
  if (answer.needs_own_text) return write_as_given(renderer, history, answer);
  std::string text = renderer.render(messages_of(turns));
  const bool thinks =
      !answer.reasoning.empty() || answer.content.find(think_closing) != std::string::npos;
  // Templates write a proper generation prompt only after a question.
  std::optional<std::string> prompt;
  if (!history.empty() && turns[turns.size() - 2].asks) {
    prompt = renderer.try_render(history, true);
    const std::optional<std::string> other =
        thinks ? thinking_prompt(renderer, history) : std::nullopt;
    // The switch may also change the start of the conversation, as Gemma 4's does.
    if (other && other != prompt && !text.starts_with(*other)) {
      std::optional<std::string> switched =
          renderer.try_render(messages_of(turns), false, thinking_switches(renderer));
      if (switched && switched->starts_with(*other))
        return Started{std::move(*switched), other->size()};
    }
    if (prompt && text.starts_with(*prompt)) return Started{std::move(text), prompt->size()};
    if (other && text.starts_with(*other)) return Started{std::move(text), other->size()};
  }
  // The answer starts where a plain one would.
  const std::optional<Probe> probe = probe_answer(renderer, history);
  if (!probe) return std::nullopt;
  std::string_view before = std::string_view(probe->text).substr(0, probe->content);
  if (before.ends_with(form.opening)) before.remove_suffix(form.opening.size());
  if (!text.starts_with(before)) return std::nullopt;
  // The answer made the template rewrite the history, which the model sees as the prompt has it.
  const bool rewrites = prompt && form.follows_prompt && !prompt->starts_with(before);
  // Only the prompt has the empty thought after which the model is to answer.
  const bool skips_thought =
      prompt && !thinks && form.opening.empty() && prompt->starts_with(before) &&
      is_empty_thought(renderer, history, std::string_view(*prompt).substr(before.size()));
  if (rewrites || skips_thought)
    return Started{*prompt + text.substr(before.size()), prompt->size()};
  return Started{std::move(text), before.size()};
}

}  // namespace

jinja::List messages_of(std::span<const Turn> turns) {
  jinja::List messages;
  messages.reserve(turns.size());
  for (const Turn& turn : turns) messages.push_back(turn.message);
  return messages;
}

AnswerText render_answer(Renderer& renderer, const AnswerForm& form, const AddedTokens& added,
                         std::span<const Turn> turns) {
  const Turn& answer = turns.back();
  auto [text, start] = find_start(renderer, form, turns).value_or(Started{"", std::string::npos});
  if (!text.ends_with(answer.missing_end)) text += answer.missing_end;
  if (form.ends_with_next_role) text += answer.has_calls ? form.end_before_tool : form.end;
  const size_t end =
      text.ends_with(form.tail) ? text.size() - form.tail.size() : jinja::strip_right(text).size();
  if (start > end) {
    reject("cannot find the answer in message ", answer.number,
           ": the chat template does not write it after its own generation prompt");
  }
  const std::string_view written = std::string_view(text).substr(start, end - start);
  expect_whole_answer(answer, written);
  const size_t stop = added.is_stop(form.end) ? written.find(form.end) : std::string::npos;
  if (stop != std::string::npos && stop + form.end.size() < written.size()) {
    reject("the chat template writes ", form.end, " within message ", answer.number,
           ", where generation would stop", answer.has_calls ? ". Give it fewer calls" : "");
  }
  return {std::move(text), {start, end}};
}

}  // namespace conclave
