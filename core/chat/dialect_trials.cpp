// Finds a template's dialect.

#include "core/chat/dialect.h"
#include "core/chat/jinja/from_json.h"

namespace conclave {
namespace {

// No filter that a template is likely to apply changes digits.
constexpr const char* trial_text = "8406029375184160293";
constexpr const char* trial_other = "9517130486295271304";
constexpr const char* trial_answer = "6284807153962948071";
constexpr const char* trial_id = "123456789";

Json said(const char* role, const Json& content) { return {{"role", role}, {"content", content}}; }

bool shows(std::string_view text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

Json trial_function() {
  return {{"name", trial_other},
          {"description", "?"},
          {"parameters", {{"type", "object"}, {"properties", Json::object()}}}};
}

}  // namespace

class Dialect::Trials {
 public:
  explicit Trials(ChatTemplate& chat_template) : renderer_(chat_template) {}

  // Empty if the template refuses them.
  std::string render(const std::vector<Json>& messages, bool prompts = false) {
    const jinja::Value list = jinja::value_from_json(Json(messages));
    return renderer_.try_render(*list.list(), prompts, variables_).value_or("");
  }

  // Renders `messages` after a user's question, and a system message if the template needs one.
  std::string after_question(std::vector<Json> messages, bool prompts = false) {
    messages.insert(messages.begin(), opening.begin(), opening.end());
    return render(messages, prompts);
  }

  void offer(const Json& tool) {
    variables_["tools"] = jinja::value_from_json(Json::array({tool}));
  }

  std::vector<Json> opening{said("user", "?")};

 private:
  Renderer renderer_;
  jinja::Namespace variables_;
};

Dialect::Dialect(ChatTemplate& chat_template, const AddedTokens& added)
    : markers_(added),
      reads_think_tags_(chat_template.mentions(think_closing)),
      has_think_tags_(reads_think_tags_ || added.id_of(think_closing) >= 0) {
  Trials trials(chat_template);
  const Json answer = said("assistant", "!");
  if (trials.after_question({answer}).empty()) {
    trials.opening.insert(trials.opening.begin(), said("system", "."));
    if (trials.after_question({answer}).empty()) return;
  }
  const Json question = said("user", "?");
  markers_.add_from(trials.after_question({answer, question, answer}), added);
  markers_.add_from(trials.after_question({}, true), added);
  markers_.add_from(trials.render({said("system", "."), question, answer}), added);
  try_roles(trials);
  try_reasoning(trials);
  try_tools(trials);
  try_calls(trials, added);
}

void Dialect::try_roles(Trials& trials) {
  const Json question = said("user", "?");
  const auto writes = [&](const char* role) {
    return shows(trials.render({said(role, trial_text), question}, true), trial_text);
  };
  // Some templates copy any role's name, which the model has then never seen.
  knows_developer_ = writes("developer") && !writes("unheard");
  const std::string both =
      trials.render({said("system", trial_text), said("system", trial_other), question}, true);
  takes_two_instructions_ = shows(both, trial_text) && shows(both, trial_other);

  const auto conversation_of = [&](const Json& content) {
    return trials.render(
        {said("system", content), said("user", content), said("assistant", content)});
  };
  const std::string from_parts =
      conversation_of(Json::array({{{"type", "text"}, {"text", trial_text}}}));
  takes_parts_ = !from_parts.empty() && from_parts == conversation_of(trial_text);
}

void Dialect::try_reasoning(Trials& trials) {
  for (const char* key : {"reasoning_content", "thinking", "reasoning", "thought"}) {
    Json answer = said("assistant", "!");
    answer[key] = trial_text;
    if (!shows(trials.after_question({answer}), trial_text)) continue;
    reasoning_field_ = key;
    return;
  }
  const Json answer = said("assistant", concat(think_opening, trial_text, think_closing, "!"));
  drops_reasoning_ = reads_think_tags_ && !shows(trials.after_question({answer}), trial_text);
}

void Dialect::try_tools(Trials& trials) {
  const auto writes = [&](const Json& function) {
    trials.offer(takes_bare_tools_ ? function : Json{{"type", "function"}, {"function", function}});
    return shows(trials.after_question({}, true), trial_other);
  };
  takes_bare_tools_ = !writes(trial_function());
  Json undescribed = trial_function();
  undescribed.erase("description");
  needs_description_ = !writes(undescribed);
  writes(trial_function());  // which leaves that tool on offer
}

void Dialect::try_calls(Trials& trials, const AddedTokens& added) {
  const auto calling = [&](const Json& arguments, size_t count = 1) {
    Json call = {{"type", "function"}, {"function", {{"name", "f"}, {"arguments", arguments}}}};
    if (needs_short_ids_) call["id"] = trial_id;
    Json message = said("assistant", needs_null_content_ ? Json() : Json(""));
    message["tool_calls"] = std::vector<Json>(count, call);
    return message;
  };
  const Json object = {{"key", trial_text}};
  const Json text = concat("{\"key\": \"", trial_text, "\"}");
  const auto comes_through = [&] {
    const std::string written = trials.after_question({calling(object)});
    // A template that only prints the arguments would write an object as Python does.
    const Json python = concat("{'key': '", trial_text, "'}");
    needs_argument_text_ =
        !shows(written, trial_text) || written == trials.after_question({calling(python)});
    return !needs_argument_text_ || shows(trials.after_question({calling(text)}), trial_text);
  };
  bool writes_calls = false;
  for (int choice = 0; choice < 4 && !writes_calls; ++choice) {
    needs_null_content_ = choice % 2 == 1;
    needs_short_ids_ = choice >= 2;
    writes_calls = comes_through();
  }
  if (!writes_calls) needs_null_content_ = needs_short_ids_ = needs_argument_text_ = false;
  const Json& arguments = needs_argument_text_ ? text : object;

  // A template may look a result's function up by the call's id, without writing that.
  const auto two_results = [&](bool has_ids) {
    Json message = calling(arguments, 2);
    message["tool_calls"][1]["function"]["name"] = "g";
    std::array results{said("tool", trial_text), said("tool", trial_other)};
    for (size_t i = 0; has_ids && i < results.size(); ++i)
      message["tool_calls"][i]["id"] = results[i]["tool_call_id"] = concat(trial_id, i);
    return trials.after_question({message, results[0], results[1]});
  };
  if (writes_calls && !needs_short_ids_) {
    const std::string with_ids = two_results(true);
    needs_short_ids_ = !shows(with_ids, trial_id) && with_ids != two_results(false);
  }

  const auto with_result = [&](const char* role, const Json& content) {
    Json result = said(role, content);
    result["tool_call_id"] = trial_id;
    return trials.after_question({writes_calls ? calling(arguments) : said("assistant", trial_text),
                                  result, said("assistant", trial_answer)});
  };
  knows_ipython_ =
      shows(with_result("ipython", concat(trial_answer, "?")), concat(trial_answer, "?"));
  takes_result_objects_ = shows(with_result("tool", {{"result", 1}}), "\"result\":");

  const auto after_call = [](const std::string& written) {
    const size_t at = written.rfind(trial_text);
    return at == std::string::npos ? "" : written.substr(at + std::string_view(trial_text).size());
  };
  const std::string closing = after_call(trials.after_question({calling(arguments)}));
  const std::string closing_of_two = after_call(trials.after_question({calling(arguments, 2)}));
  if (writes_calls && closing_of_two.starts_with(closing))
    missing_end_ = closing_of_two.substr(closing.size());
  const std::string loop = after_call(with_result("tool", "?"));
  if (loop.starts_with(closing)) markers_.add_around_result(loop.substr(closing.size()), added);
}

}  // namespace conclave
