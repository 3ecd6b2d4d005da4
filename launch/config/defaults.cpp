#include "launch/config/defaults.h"

#include <numeric>

#include "core/fields.h"
#include "core/util/portable.h"
#include "launch/config/base_model.h"
#include "launch/config/resolve.h"

namespace conclave {
namespace {

constexpr int64_t text_context = 2048;
// This holds many packed conversations, and any usual multiple-choice question.
constexpr int64_t roomy_context = 1024;
// A text of this size lasts for about the default number of steps.
constexpr int64_t large_text = 64'000'000;
constexpr int64_t most_new_context = 8192;  // for a model that is trained from scratch

// The keys that choose the objective, and say how long its completions are.
Config objective_of(const Settings& settings) {
  Settings own;
  for (const char* key :
       {"train.objective", "grpo.max_tokens", "distill.on_policy", "distill.max_tokens"}) {
    if (settings.contains(key)) own[key] = settings.at(key);
  }
  return resolve(own);
}

// A Situation, with what the user's own settings add to it.
struct Facts : Situation {
  Facts(const Settings& settings, const Situation& situation)
      : Situation(situation),
        objective(objective_of(settings)),
        adapts(resolve_only(settings, "lora.rank").lora.is_on()),
        has_text(text_sizes ? !text_sizes->empty()
                            : objective.data.row_use == RowUse::conversations),
        wants_room(resolve_only(settings, "data.packing").data.packing ||
                   !resolve_only(settings, "data.choices").data.choices.empty()),
        adds_tokens(!resolve_only(settings, "data.new_tokens").data.new_tokens.empty()),
        keeps_routers(model && !(settings.contains("moe.num_experts") &&
                                 upcycles(resolve_only(settings, "moe.num_experts"), *model))),
        stretches_rope(model && model->model.rope.scaling == RopeScaling::none &&
                       settings.contains("model.rope_scaling")),
        stretch(stretches_rope ? resolve_only(settings, "model.rope_factor").model.rope.factor
                               : 1) {}

  Config objective;
  bool adapts;
  bool has_text;
  bool wants_room;
  bool adds_tokens;
  bool keeps_routers;  // they come trained, with the model
  bool stretches_rope;
  double stretch;
};

// Null leaves a key to its plain default.
Json when(bool applies, const Json& value) { return applies ? value : Json(); }

Json context_for(const Facts& run) {
  const int64_t longest = run.longest_conversation +
                          (run.objective.is_on_policy() ? run.objective.completion_limit() : 0);
  if (!run.model) {
    return when(longest > ModelConfig().context_length, std::min(longest, most_new_context));
  }
  int64_t least = run.has_text ? text_context : run.wants_room ? roomy_context : 1;
  for (const int64_t size : run.text_sizes.value_or(std::vector<int64_t>()))
    least = std::min(least, std::max<int64_t>(1, size - 1));
  const int64_t wanted = std::max(longest, least);
  const auto most = static_cast<int64_t>(
      std::min(static_cast<double>(run.model_context) * run.stretch, double{1 << 20}));
  return when(run.model->model.positions != Positions::learned, std::min(wanted, most));
}

bool is_read_once(const Facts& run) {
  return run.model && run.text_sizes &&
         std::reduce(run.text_sizes->begin(), run.text_sizes->end()) < large_text;
}

// Preferences and rewards only steer a model, and it soon drifts at a rate that suits imitation.
Json rate_for(const Facts& run) {
  if (run.objective.trains_by(ObjectiveChoice::dpo) ||
      run.objective.trains_by(ObjectiveChoice::grpo))
    return when(run.model, run.adapts ? 1e-5 : 1e-6);
  return when(run.model, run.adapts ? 2e-4 : 2e-5);
}

struct Rule {
  const char* key;
  Json (*value)(const Facts& run);
};

constexpr Rule rules[] = {
    {"model.context_length", context_for},
    {"model.dropout", [](const Facts& run) { return when(run.model, 0); }},
    {"model.rope_original_context",
     [](const Facts& run) { return when(run.stretches_rope, run.model_context); }},
    {"model.vocab_size",
     [](const Facts& run) {
       return when(run.model && run.adds_tokens && run.tokenizer_size > run.model->model.vocab_size,
                   run.tokenizer_size);
     }},
    // Trained routers are balanced already, and a narrow data set should not be spread evenly.
    {"moe.balance_loss",
     [](const Facts& run) {
       return when(run.keeps_routers && (run.adapts || !run.has_text), "none");
     }},
    {"moe.bias_rate",
     [](const Facts& run) { return when(run.keeps_routers && run.model->moe.selection_bias, 0); }},
    {"lora.tokens",
     [](const Facts& run) { return when(!run.untrained_tokens.empty(), run.untrained_tokens); }},
    {"train.epochs", [](const Facts& run) { return when(is_read_once(run), 1); }},
    {"optimizer.lr", rate_for},
    {"optimizer.warmup_steps",
     [](const Facts& run) {
       return when(run.model && run.steps > 0, std::min(ceil_div(run.steps, 20), run.steps - 1));
     }},
    {"optimizer.weight_decay", [](const Facts& run) { return when(run.model, 0); }},
    // These two have no rule, but they decide what a run reads, so it keeps them.
    {"data.truncate", [](const Facts& /*run*/) { return Json(); }},
    {"data.new_tokens", [](const Facts& /*run*/) { return Json(); }},
};

Setting as_setting(const Json& value) {
  Setting setting{{}, value.is_array(), "chosen for this run"};
  for (const Json& item : value) {
    setting.values.push_back(item.is_string() ? item.get<std::string>() : to_line(item));
  }
  return setting;
}

}  // namespace

std::vector<std::string> suit_defaults(Settings& settings, const Situation& situation) {
  const Facts facts(settings, situation);
  const bool has_length = settings.contains("train.steps") || settings.contains("train.tokens");
  const Json plain = values_by_key(Config());
  const Json stored = facts.earlier ? values_by_key(*facts.earlier) : Json();
  std::vector<std::string> chosen;
  for (const auto& [key, rule] : rules) {
    if (settings.contains(key) || (has_length && key == std::string_view("train.epochs"))) continue;
    const Json value = facts.earlier ? stored.at(key) : rule(facts);
    if (value.is_null()) continue;
    settings[key] = as_setting(value);
    if (!facts.earlier || (!find_key(key).is_of_model() && value != plain.at(key)))
      chosen.emplace_back(key);
  }
  return chosen;
}

}  // namespace conclave
