// Our own family, for models that no stock class of transformers holds. Its files are Qwen3-MoE's
// with more settings and tensors, and modeling_conclave.py beside them.

#include <algorithm>
#include <set>

#include "core/fields.h"
#include "core/formats/families/common_names.h"
#include "core/formats/families/family.h"

namespace conclave {

extern const char* const modelling_file;  // modeling_conclave.py, embedded by the build

namespace {

// The further keys that modeling_conclave.py implements. config.json has each without its section.
// Export refuses a model that sets any other key that affects inference.
struct OwnKey {
  std::string_view key;
  bool is_in_every_export = false;  // if not, an older export may lack it, and it takes its default
  std::string_view alias;           // its name there, if transformers gives the plain one a meaning

  [[nodiscard]] std::string name() const {
    return std::string(alias.empty() ? key.substr(key.find('.') + 1) : alias);
  }
};

const std::vector<OwnKey>& own_keys() {
  static const std::vector<OwnKey> keys{
      {"model.output_bias"},
      {"model.qk_norm_scope"},
      {"model.qkv_clip"},
      {"model.attention_scale"},
      {"model.attention_sinks"},
      {"model.sliding_window", false, "window"},
      {"model.full_attention_layers"},
      {"model.value_dim"},
      {"model.kv_rank"},
      {"model.query_rank"},
      {"model.rope_dim"},
      {"model.rope_interleaved"},
      {"model.rope_scaling", false, "rope_rule"},
      {"model.rope_factor"},
      {"model.rope_original_context"},
      {"model.rope_low_freq_factor"},
      {"model.rope_high_freq_factor"},
      {"model.rope_beta_fast"},
      {"model.rope_beta_slow"},
      {"model.rope_truncate"},
      {"model.rope_attention_factor"},
      {"model.rope_mscale"},
      {"model.rope_mscale_all_dim"},
      {"model.dense_layers"},
      {"model.dense_dim"},
      {"model.embedding_multiplier"},
      {"model.residual_multiplier"},
      {"model.logits_divisor"},
      {"model.delta_layers"},
      {"model.mamba_layers"},
      {"model.recurrent_heads"},
      {"model.recurrent_key_heads"},
      {"model.recurrent_key_dim"},
      {"model.recurrent_value_dim"},
      {"model.recurrent_taps"},
      {"model.recurrent_conv_bias"},
      {"model.recurrent_bias"},
      {"model.logit_cap"},
      {"model.round_embedding_multiplier"},
      {"model.zero_centered_norms"},
      {"model.post_norms"},
      {"model.layer_scalars"},
      {"model.attention_gate"},
      {"model.value_norm"},
      {"model.full_head_dim"},
      {"model.full_kv_heads"},
      {"model.full_rope_theta"},
      {"model.full_rope_share"},
      {"model.full_keys_as_values"},
      {"model.mixer_only_layers"},
      {"model.feed_forward_only_layers"},
      {"moe.latent_dim"},
      {"moe.router_norm"},
      {"moe.branch_norms"},
      {"moe.expert_scales"},
      {"moe.shared_dim"},
      {"moe.shared_gate"},
      {"moe.routing_scale"},
      {"moe.router_bias"},
      {"moe.expert_bias"},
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

// By Activation.
constexpr std::array hidden_acts{"gelu",           "relu",  "silu",
                                 "clamped_swiglu", "relu2", "gelu_pytorch_tanh"};

// These read one field of config.json by the key's rule in fields.h.

template <class Field, class... Rule>
void read_field(const ConfigFile& file, const std::string& name, Field& field, const Rule&...) {
  field = file.get(name).get<Field>();
}

void read_field(const ConfigFile& file, const std::string& name, int64_t& field,
                const Whole& rule) {
  field =
      rule.may_be_auto && file.get(name) == "auto" ? 0 : file.whole(name, rule.least, rule.most);
}

void read_field(const ConfigFile& file, const std::string& name, std::vector<int64_t>& field,
                const Whole& rule) {
  std::set<int64_t> numbers;
  for (const nlohmann::json& number : file.get(name)) {
    numbers.insert(ConfigFile({{name, number}}, file.source()).whole(name, rule.least, rule.most));
  }
  field.assign(numbers.begin(), numbers.end());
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
  for (const char* replaced :
       {"rope_parameters", "rope_scaling", "sliding_window", "use_sliding_window", "attention_bias",
        "mlp_only_layers", "decoder_sparse_step"}) {
    fields.erase(replaced);
  }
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
NameRows own_recurrent_layer() {
  return {
      {"layers.{layer}.recurrent.input",       "", "model.layers.{layer}.self_attn.in_proj.weight"},
      {"layers.{layer}.recurrent.input_bias",  "", "model.layers.{layer}.self_attn.in_proj.bias"},
      {"layers.{layer}.recurrent.conv",        "", "model.layers.{layer}.self_attn.conv1d.weight", Layout::convolution},
      {"layers.{layer}.recurrent.conv_bias",   "", "model.layers.{layer}.self_attn.conv1d.bias"},
      {"layers.{layer}.recurrent.decay_bias",  "", "model.layers.{layer}.self_attn.dt_bias"},
      {"layers.{layer}.recurrent.log_rate",    "", "model.layers.{layer}.self_attn.A_log"},
      {"layers.{layer}.recurrent.skip",        "", "model.layers.{layer}.self_attn.D"},
      {"layers.{layer}.recurrent.norm",        "", "model.layers.{layer}.self_attn.norm.weight"},
      {"layers.{layer}.recurrent.output",      "", "model.layers.{layer}.self_attn.out_proj.weight"},
      {"layers.{layer}.recurrent.output_bias", "", "model.layers.{layer}.self_attn.out_proj.bias"}};
}

NameRows own_tensors() {
  return {
      {"layers.{layer}.attention_output_norm",  "", "model.layers.{layer}.attention_output_norm.weight"},
      {"layers.{layer}.moe_output_norm",        "", "model.layers.{layer}.mlp_output_norm.weight"},
      {"layers.{layer}.scalar",                 "", "model.layers.{layer}.layer_scalar"},
      {"layers.{layer}.moe.selection_bias",     "", "model.layers.{layer}.mlp.selection_bias"},
      {"layers.{layer}.moe.router_norm",        "", "model.layers.{layer}.mlp.router_norm.weight"},
      {"layers.{layer}.moe.expert_scales",      "", "model.layers.{layer}.mlp.expert_scales"},
      {"layers.{layer}.moe.shared.norm",        "", "model.layers.{layer}.mlp.shared_norm.weight"},
      {"layers.{layer}.moe.shared.output_norm", "", "model.layers.{layer}.mlp.shared_output_norm.weight"},
      {"layers.{layer}.moe.output_norm",        "", "model.layers.{layer}.mlp.output_norm.weight"},
      {"layers.{layer}.moe.latent_down",        "", "model.layers.{layer}.mlp.latent_down.weight"},
      {"layers.{layer}.moe.latent_down_bias",   "", "model.layers.{layer}.mlp.latent_down.bias"},
      {"layers.{layer}.moe.latent_up",          "", "model.layers.{layer}.mlp.latent_up.weight"},
      {"layers.{layer}.moe.latent_up_bias",     "", "model.layers.{layer}.mlp.latent_up.bias"}};
}
// clang-format on

}  // namespace

Family conclave_family() {
  return {
      .model_type = "conclave",
      .read_config = read_config,
      .write_config = write_config,
      .hugging_face = hf_moe_forms(joined({hf_attention(), own_recurrent_layer(), hf_dense_layer(),
                                           hf_router(), own_tensors(), hf_shared_experts()})),
      .modelling_file = modelling_file};
}

}  // namespace conclave
