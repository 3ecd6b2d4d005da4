#include "core/formats/peft/settings.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cmath>

#include "core/formats/hugging_face/weight_files.h"

namespace conclave {
namespace {

bool ends_with_name(const std::string& name, const std::string& end) {
  return name.ends_with(end) && (name == end || name[name.size() - end.size() - 1] == '.');
}

void refuse_other_kinds(const ConfigFile& file) {
  file.require("peft_type", "LORA");
  file.require("task_type", "CAUSAL_LM");
  for (const char* key : {"lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora",
                          "use_bdlora", "arrow_config", "kasa_config"}) {
    if (!file.get(key).empty() && file.get(key) != false) file.unsupported(key, file.get(key));
  }
  // The other ways to start an adapter also change its base.
  const nlohmann::json start = file.get("init_lora_weights");
  const std::array plain{"gaussian", "eva", "orthogonal", "mica"};
  if (start.is_string() && std::ranges::count(plain, lower_case(start)) == 0) {
    reject(file.source(), ": init_lora_weights is ", start.dump().substr(0, 80),
           ", which changes the base too. Merge the adapter in PEFT, and give that folder");
  }
}

std::shared_ptr<void> expression_for(const std::string& key, const std::string& source) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.';
  };
  if (std::ranges::all_of(key, is_plain)) return {};
  const std::string text = concat("(.*\\.)?(", key, ")$");
  int status = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                                   PCRE2_ANCHORED, &status, &offset, nullptr);
  if (!code) reject(source, ": cannot read the alpha_pattern ", key.substr(0, 200));
  return {code, pcre2_code_free};
}

bool matches(const void* expression, const std::string& name, const std::string& source) {
  const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                pcre2_match_data_free);
  const int status = pcre2_match(static_cast<const pcre2_code*>(expression),
                                 reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                                 match.get(), nullptr);
  if (status < PCRE2_ERROR_NOMATCH) reject(source, ": an alpha_pattern takes too long to match");
  return status >= 0;
}

}  // namespace

bool holds_adapter(const Path& folder) {
  return std::filesystem::exists(folder / adapter_config_file) && !holds_weights(folder);
}

PeftSettings::PeftSettings(const Path& file) : source_(file) {
  with_json_file<Json>(file, [&](const Json& fields) {
    const ConfigFile settings(fields, file);
    refuse_other_kinds(settings);
    base = settings.get("base_model_name_or_path", "");
    const std::string revision = settings.get("revision", "");
    if (!revision.empty() && !std::filesystem::is_directory(base)) base += "@" + revision;
    keeps_tying = settings.flag("ensure_weight_tying", false);
    for (const std::string module : settings.get("modules_to_save")) {
      copies_embeddings = copies_embeddings || module.ends_with("embed_tokens") ||
                          module.ends_with("embeddings") || module.ends_with("lm_head");
    }
    const std::string version = settings.get("peft_version", "");
    swaps_factors = version.starts_with("0.17.") || version.starts_with("0.18.");
    for (const std::string name : settings.get("target_parameters")) parameters_.push_back(name);
    alpha_ = settings.real("lora_alpha", 8);
    is_rank_stabilised_ = settings.flag("use_rslora", false);
    const Json patterns = fields.value("alpha_pattern", Json());  // the first that matches wins
    for (const auto& [key, alpha] : patterns.items())
      alphas_.push_back({key, expression_for(key, file), alpha});
    const nlohmann::json tokens = settings.get("trainable_token_indices");
    if (tokens.is_array()) {
      tokens_["embed_tokens"] = tokens_["embeddings"] = whole_numbers(tokens);
    } else {
      for (const auto& [module, ids] : tokens.items()) tokens_[module] = whole_numbers(ids);
    }
  });
}

bool PeftSettings::targets(const std::string& parameter) const {
  return std::ranges::any_of(
      parameters_, [&](const std::string& end) { return ends_with_name(parameter, end); });
}

double PeftSettings::scale_of(const std::string& module, int64_t rank) const {
  const std::string weight = module + ".weight";
  const std::string& name = targets(weight) ? weight : module;
  const auto found = std::ranges::find_if(alphas_, [&](const AlphaPattern& pattern) {
    return pattern.expression ? matches(pattern.expression.get(), name, source_)
                              : ends_with_name(name, pattern.key);
  });
  const auto size = static_cast<double>(rank);
  return (found == alphas_.end() ? alpha_ : found->alpha) /
         (is_rank_stabilised_ ? std::sqrt(size) : size);
}

std::vector<int64_t> PeftSettings::tokens_of(const std::string& module) const {
  for (const auto& [end, tokens] : tokens_) {
    if (ends_with_name(module, end)) return tokens;
  }
  return {};
}

}  // namespace conclave
