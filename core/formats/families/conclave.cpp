// Our own family, for models that no stock class of transformers holds. Its files are Qwen3-MoE's
// with more settings and tensors, and modeling_conclave.py beside them.

#include <algorithm>

#include "core/fields.h"
#include "core/formats/families/family.h"

namespace conclave {

extern const char* const modelling_file;  // modeling_conclave.py, embedded by the build

namespace {

// The further keys that modeling_conclave.py implements. config.json has each without its section.
// Export refuses a model that sets any other key that affects inference.
struct OwnKey {
  std::string_view key;
  bool is_in_every_export = false;  // if not, an older export may lack it, and it takes its default

  [[nodiscard]] std::string name() const { return std::string(key.substr(key.find('.') + 1)); }
};

const std::vector<OwnKey>& own_keys() {
  static const std::vector<OwnKey> keys{
      {"model.positions", true},     //
      {"model.qk_norm", true},       //
      {"model.qkv_bias", true},      //
      {"moe.scoring", true},         //
      {"moe.selection_bias", true},  //
      {"moe.num_groups", true},      //
      {"moe.top_groups", true},      //
      {"moe.shared_experts", true},
  };
  return keys;
}

constexpr std::array hidden_acts{"gelu", "relu", "silu"};  // by Activation

// These read one field of config.json by the key's rule in fields.h.

template <class Field, class... Rule>
void read_field(const ConfigFile& file, const std::string& name, Field& field, const Rule&...) {
  field = file.get(name).get<Field>();
}

void read_field(const ConfigFile& file, const std::string& name, int64_t& field,
                const Whole& rule) {
  field = file.whole(name, rule.least, rule.most);
}

template <class Enum>
void read_field(const ConfigFile& file, const std::string& name, Enum& field, const Names& names) {
  const auto found = std::ranges::find(names, file.get(name).get<std::string>());
  if (found == names.end()) file.unsupported(name, file.get(name));
  field = static_cast<Enum>(found - names.begin());
}

Config read_config(const ConfigFile& file) {
  Config config = qwen3_moe_family().read_config(file.without("hidden_act"));
  if (!file.get("hidden_act").is_null()) {
    read_field(file, "hidden_act", config.moe.activation,
               Names(hidden_acts.begin(), hidden_acts.end()));
  }
  for_each_field(config, [&](const char* key, auto& field, const auto&... rule) {
    const auto own = std::ranges::find(own_keys(), key, &OwnKey::key);
    if (own == own_keys().end()) return;
    if (!file.get(own->name()).is_null()) return read_field(file, own->name(), field, rule...);
    if (own->is_in_every_export) reject(file.source(), ": ", own->name(), " is missing");
  });
  return config;
}

Json write_config(const Config& config) {
  Json fields = qwen3_moe_family().write_config(config);
  fields.erase("rope_parameters");
  fields.update({{"architectures", {"ConclaveForCausalLM"}},
                 {"model_type", "conclave"},
                 {"hidden_act", hidden_acts.at(static_cast<size_t>(config.moe.activation))},
                 {"auto_map",
                  {{"AutoConfig", "modeling_conclave.ConclaveConfig"},
                   {"AutoModelForCausalLM", "modeling_conclave.ConclaveForCausalLM"}}}});
  const Json values = values_by_key(config);
  for (const OwnKey& own : own_keys()) fields[own.name()] = values.at(std::string(own.key));
  return fields;
}

// clang-format off
TensorNames with_own_tensors(TensorNames names) {
  const auto insert = [&](std::string_view before, std::initializer_list<TensorName> rows) {
    names.rows.insert(std::ranges::find(names.rows, before, &TensorName::parameter), rows);
  };
  insert("layers.{layer}.attention_norm", {
      {"position_embedding", "", "model.embed_positions.weight"}});
  insert("layers.{layer}.attention.query_norm", {
      {"layers.{layer}.attention.qkv_bias", "query", "model.layers.{layer}.self_attn.q_proj.bias"},
      {"layers.{layer}.attention.qkv_bias", "key",   "model.layers.{layer}.self_attn.k_proj.bias"},
      {"layers.{layer}.attention.qkv_bias", "value", "model.layers.{layer}.self_attn.v_proj.bias"}});
  insert("layers.{layer}.moe.experts.up", {
      {"layers.{layer}.moe.selection_bias", "",     "model.layers.{layer}.mlp.selection_bias"},
      {"layers.{layer}.moe.shared.up",      "gate", "model.layers.{layer}.mlp.shared_experts.gate_proj.weight"},
      {"layers.{layer}.moe.shared.up",      "up",   "model.layers.{layer}.mlp.shared_experts.up_proj.weight"},
      {"layers.{layer}.moe.shared.down",    "",     "model.layers.{layer}.mlp.shared_experts.down_proj.weight"}});
  return names;
}
// clang-format on

}  // namespace

Family conclave_family() {
  Family family{.model_type = "conclave",
                .read_config = read_config,
                .write_config = write_config,
                .modelling_file = modelling_file};
  std::ranges::transform(qwen3_moe_family().hugging_face, std::back_inserter(family.hugging_face),
                         with_own_tensors);
  return family;
}

}  // namespace conclave
