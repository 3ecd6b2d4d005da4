#include "launch/config/base_model.h"

#include "core/fields.h"
#include "core/util/error.h"
#include "launch/config/print.h"
#include "launch/config/resolve.h"

namespace conclave {
namespace {

bool is_inherited(const Key& key, Origin origin) {
  return key.is_of_model() || (origin == Origin::same_run && key.role == KeyRole::adapters);
}

// Whether a run with `config` may have another value than the model `base` that it starts from.
bool may_differ(const Key& key, const Config& config, const Config& base, Origin origin) {
  if (!is_inherited(key, origin)) return true;
  if (origin == Origin::same_run) return false;
  const std::string_view name = key.name;
  if (name == "model.context_length") return base.model.positions != Positions::learned;
  if (name == "model.vocab_size")
    return !config.data.new_tokens.empty() && config.model.vocab_size > base.model.vocab_size;
  const bool is_upcycled = upcycles(config, base);
  const bool is_imported = origin == Origin::imported;
  if (key.role == KeyRole::training_parameters) return is_upcycled || is_imported;
  if (key.free_for == FreeFor::new_router)
    return is_upcycled || (is_imported && base.moe.num_experts == 1);
  return key.free_for == FreeFor::new_run;
}

}  // namespace

bool upcycles(const Config& config, const Config& base) {
  return base.moe.num_experts == 1 && config.moe.num_experts > 1;
}

void inherit_model(Settings& settings, const Config& base, const std::string& source,
                   Origin origin) {
  Config inherited = base;
  const bool is_upcycled = origin != Origin::same_run && settings.contains("moe.num_experts") &&
                           upcycles(resolve_only(settings, "moe.num_experts"), base);
  if (is_upcycled) inherited.moe.normalize_top_k = true;  // so the copies add up to the original
  for (const auto& [key, setting] : parse_settings(to_json(inherited), source)) {
    if (!is_inherited(find_key(key), origin) && key != "model.family") continue;
    if (is_upcycled && (key == "moe.top_k" || key == "moe.top_groups")) continue;
    settings.try_emplace(key, Setting{setting.values, false, source});
  }
}

void check_same_model(const Config& config, const Config& base, const std::string& source,
                      Origin origin) {
  if (origin != Origin::same_run && upcycles(config, base) && config.lora.is_on()) {
    reject(
        "lora.rank cannot be used while upcycling, since the new routers would be frozen. Upcycle ",
        "in one run, and start the LoRA run from that");
  }
  const Json theirs = values_by_key(base);
  const Json ours = values_by_key(config);
  const auto text = [](const Json& value) {
    return value.is_string() ? value.get<std::string>() : to_line(value);
  };
  for (const auto& [key, value] : ours.items()) {  // in order, so a cause comes before its effects
    if (value == theirs.at(key) || may_differ(find_key(key), config, base, origin)) continue;
    reject(key, " is ", text(value), ", but the model in ", source, " has ", text(theirs.at(key)),
           ". ",
           origin == Origin::same_run ? "Change it back, or choose another output folder"
                                      : "Leave the key out to take the model's value");
  }
}

}  // namespace conclave
