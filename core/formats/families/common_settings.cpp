#include "core/formats/families/common_settings.h"

#include <algorithm>
#include <cmath>

#include "core/model/layers/attention/rope_spec.h"

namespace conclave {
namespace {

using nlohmann::json;

constexpr std::array rope_types{"default", "linear", "llama3", "yarn"};  // by RopeScaling

// As in transformers, rope_scaling takes the place of all of rope_parameters.
ConfigFile rope_section(const ConfigFile& file) {
  return file.section(file.get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
}

RopeConfig read_rope_scaling(const ConfigFile& file) {
  const ConfigFile section = rope_section(file);
  const json type = section.get("rope_type", section.get("type", "default"));
  const auto* found =
      std::ranges::find_if(rope_types, [&](const char* name) { return type == name; });
  if (found == rope_types.end()) section.unsupported("rope_type", type);
  RopeConfig rope{static_cast<RopeScaling>(found - rope_types.begin())};
  if (rope.scaling == RopeScaling::none) return rope;
  const char* original = "original_max_position_embeddings";
  const int64_t longest = file.whole("max_position_embeddings", 1, 1 << 30);
  rope.original_context =
      file.whole(original, 1, 1 << 30, section.whole(original, 1, 1 << 30, longest));
  const bool is_implied = rope.scaling == RopeScaling::yarn && section.is_null("factor");
  rope.factor = is_implied
                    ? static_cast<double>(longest) / static_cast<double>(rope.original_context)
                    : section.real("factor");
  if (rope.scaling == RopeScaling::llama3) {
    rope.low_freq_factor = section.real("low_freq_factor");
    rope.high_freq_factor = section.real("high_freq_factor");
  }
  if (rope.scaling == RopeScaling::yarn) {
    rope.beta_fast = section.real("beta_fast", rope.beta_fast);
    rope.beta_slow = section.real("beta_slow", rope.beta_slow);
    rope.truncate = section.flag("truncate", true);
    rope.attention_factor = section.real("attention_factor", 0);
    rope.mscale = section.real("mscale", 0);
    rope.mscale_all_dim = section.real("mscale_all_dim", 0);
  }
  return rope;
}

Json write_rope_scaling(const RopeConfig& rope) {
  Json fields = {{"rope_type", rope_types.at(static_cast<size_t>(rope.scaling))}};
  if (rope.scaling == RopeScaling::none) return fields;
  fields["factor"] = rope.factor;
  if (rope.scaling == RopeScaling::linear) return fields;
  fields["original_max_position_embeddings"] = rope.original_context;
  if (rope.scaling == RopeScaling::llama3) {
    return merged(
        {fields,
         {{"low_freq_factor", rope.low_freq_factor}, {"high_freq_factor", rope.high_freq_factor}}});
  }
  fields.update({{"beta_fast", rope.beta_fast}, {"beta_slow", rope.beta_slow}});
  if (!rope.truncate) fields["truncate"] = false;
  if (rope.attention_factor > 0) fields["attention_factor"] = rope.attention_factor;
  if (rope.mscale > 0) fields["mscale"] = rope.mscale;
  if (rope.mscale_all_dim > 0) fields["mscale_all_dim"] = rope.mscale_all_dim;
  return fields;
}

int64_t read_rope_dim(const ConfigFile& file, const FamilyDefaults& defaults, int64_t head_dim) {
  const char* key = "partial_rotary_factor";
  const bool is_partial = defaults.rotary_share > 0;
  const double share =
      rope_section(file).real(key, file.real(key, is_partial ? defaults.rotary_share : 1));
  if (share == 1) return 0;
  const double size = std::floor(static_cast<double>(head_dim) * share);
  if (!is_partial || size < 1 || share > 1) file.unsupported(key, share);
  return static_cast<int64_t>(size);
}

}  // namespace

Json merged(std::initializer_list<Json> objects) {
  Json all = Json::object();
  for (const Json& object : objects) all.update(object);
  return all;
}

Config read_common(const ConfigFile& file, const FamilyDefaults& defaults) {
  file.require("hidden_act", "silu");
  Config config;
  ModelConfig& model = config.model;
  model.vocab_size = file.whole("vocab_size", 1, 1 << 24);
  model.context_length =
      std::min<int64_t>(file.whole("max_position_embeddings", 1, 1 << 30), 1 << 20);
  model.emb_dim = file.whole("hidden_size", 1, 1 << 16);
  model.num_layers = file.whole("num_hidden_layers", 1, 1 << 10);
  model.num_heads = file.whole("num_attention_heads", 1, 1 << 10);
  const bool has_usual_groups = defaults.kv_heads > 0 && !file.is_null("num_key_value_heads");
  model.num_kv_heads = file.whole("num_key_value_heads", 1, 1 << 10,
                                  has_usual_groups ? defaults.kv_heads : model.num_heads);
  model.head_dim =
      file.whole("head_dim", 1, 1 << 12,
                 defaults.head_dim > 0 ? defaults.head_dim : model.emb_dim / model.num_heads);
  model.dropout = 0;
  model.positions = Positions::rope;
  model.rope_theta =
      rope_section(file).real("rope_theta", file.real("rope_theta", defaults.rope_theta));
  model.rope = read_rope_scaling(file);
  model.rope_dim = read_rope_dim(file, defaults, model.head_dim);
  model.norm_eps = file.real("rms_norm_eps", defaults.norm_eps);
  model.tie_embeddings = file.flag("tie_word_embeddings", false);
  config.moe.num_experts = config.moe.top_k = 1;
  config.moe.use_noisy_top_k = false;
  config.moe.activation = Activation::swiglu;
  return config;
}

Json write_common(const Config& config, const char* model_type, const char* class_name) {
  const ModelConfig& model = config.model;
  const Json scaling = write_rope_scaling(model.rope);
  Json parameters = scaling;
  parameters["rope_theta"] = model.rope_theta;
  return {{"architectures", {class_name}},
          {"model_type", model_type},
          {"vocab_size", model.vocab_size},
          {"max_position_embeddings", model.context_length},
          {"hidden_size", model.emb_dim},
          {"num_hidden_layers", model.num_layers},
          {"num_attention_heads", model.num_heads},
          {"num_key_value_heads", model.num_kv_heads},
          {"head_dim", model.head_dim},
          {"rope_theta", model.rope_theta},
          {"rope_scaling", model.rope.scaling == RopeScaling::none ? Json() : scaling},
          {"rope_parameters", parameters},
          {"rms_norm_eps", model.norm_eps},
          {"tie_word_embeddings", model.tie_embeddings},
          {"hidden_act", "silu"}};
}

void read_experts(const ConfigFile& file, const char* count_key, const char* width_key,
                  MoeConfig& moe) {
  const char* alias = "num_local_experts";
  moe.num_experts = file.whole(file.get(alias).is_null() ? count_key : alias, 1, 1 << 14);
  moe.top_k = file.whole("num_experts_per_tok", 1, 1 << 14);
  moe.expert_dim = file.whole(width_key, 1, 1 << 18);
}

Json write_experts(const MoeConfig& moe, const char* count_key, const char* width_key) {
  return {{count_key, moe.num_experts},
          {"num_experts_per_tok", moe.top_k},
          {width_key, moe.expert_dim}};
}

void read_attention_bias(const ConfigFile& file, bool otherwise, ModelConfig& model) {
  model.qkv_bias = model.output_bias = file.flag("attention_bias", otherwise);
}

void read_windows(const ConfigFile& file, int64_t window,
                  const std::function<bool(int64_t layer)>& slides, ModelConfig& model) {
  const json types = file.get("layer_types");
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != model.num_layers)) {
    reject(file.source(), ": layer_types must list ", plural(model.num_layers, "layer"));
  }
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    const bool has_window =
        types.is_null() ? window > 0 && slides(layer) : types[layer] != "full_attention";
    if (!types.is_null() && has_window && (types[layer] != "sliding_attention" || window == 0)) {
      file.unsupported("layer_types", types[layer]);
    }
    if (!has_window) model.full_attention_layers.push_back(layer);
  }
  model.sliding_window = std::ssize(model.full_attention_layers) < model.num_layers ? window : 0;
  if (model.sliding_window == 0) model.full_attention_layers.clear();
}

Json write_layer_types(const ModelConfig& model) {
  std::vector<std::string> types(model.num_layers,
                                 model.sliding_window > 0 ? "sliding_attention" : "full_attention");
  for (const int64_t layer : model.full_attention_layers) types[layer] = "full_attention";
  return {{"layer_types", types}};
}

int64_t read_qwen_window(const ConfigFile& file) {
  if (!file.flag("use_sliding_window", false) || file.is_null("sliding_window")) return 0;
  return file.whole("sliding_window", 1, 1 << 30, 4096);
}

Json write_qwen_window(const ModelConfig& model) {
  return {{"use_sliding_window", model.sliding_window > 0},
          {"sliding_window", model.sliding_window > 0 ? Json(model.sliding_window) : Json()}};
}

void read_qwen_dense_layers(const ConfigFile& file, ModelConfig& model) {
  const json listed = file.get("mlp_only_layers", json::array());
  const int64_t step = file.whole("decoder_sparse_step", 1, 1 << 10, 1);
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    const bool is_listed =
        std::ranges::any_of(listed, [&](const json& one) { return one == layer; });
    if (is_listed || (layer + 1) % step != 0) model.dense_layers.push_back(layer);
  }
  if (!model.dense_layers.empty()) model.dense_dim = file.whole("intermediate_size", 1, 1 << 18);
}

Json write_qwen_dense_layers(const Config& config) {
  const ModelConfig& model = config.model;
  return {{"intermediate_size",
           model.dense_layers.empty() ? config.moe.expert_dim : model.dense_width()},
          {"decoder_sparse_step", 1},
          {"mlp_only_layers", model.dense_layers}};
}

void read_deepseek_moe(const ConfigFile& file, const Json& usual, Config& config) {
  file.require("scoring_func", "sigmoid");
  file.require("topk_method", "noaux_tc");
  file.require("moe_layer_freq", 1);
  const auto whole = [&](const char* key, int64_t least, int64_t most) {
    return file.whole(key, least, most, usual.at(key).get<int64_t>());
  };
  MoeConfig& moe = config.moe;
  read_experts(file, "n_routed_experts", "moe_intermediate_size", moe);
  moe.scoring = Scoring::sigmoid;
  moe.selection_bias = true;
  moe.balance_loss = BalanceLoss::none;
  moe.normalize_top_k = file.flag("norm_topk_prob", true);
  moe.num_groups = whole("n_group", 1, 1 << 14);
  moe.top_groups = whole("topk_group", 1, 1 << 14);
  moe.routing_scale =
      file.real("routed_scaling_factor", usual.at("routed_scaling_factor").get<double>());
  moe.shared_experts = file.whole("n_shared_experts", 1, 1 << 8, 1);
  const int64_t dense =
      std::min(whole("first_k_dense_replace", 0, 1 << 10), config.model.num_layers);
  for (int64_t layer = 0; layer < dense; ++layer) config.model.dense_layers.push_back(layer);
  if (dense > 0) config.model.dense_dim = file.whole("intermediate_size", 1, 1 << 18);
}

// The class always has a shared expert.
Json write_deepseek_moe(const Config& config) {
  const MoeConfig& moe = config.moe;
  return merged(
      {write_experts(moe, "n_routed_experts", "moe_intermediate_size"),
       {{"norm_topk_prob", moe.normalize_top_k},
        {"n_group", moe.num_groups},
        {"topk_group", moe.top_groups},
        {"routed_scaling_factor", moe.routing_scale},
        {"n_shared_experts", std::clamp<int64_t>(moe.shared_width() / moe.expert_dim, 1, 1 << 8)},
        {"first_k_dense_replace", config.model.dense_layers.size()},
        {"intermediate_size", config.model.dense_width()},
        {"num_nextn_predict_layers", 0}}});
}

Json with_rotary_share(Json fields, const ModelConfig& model) {
  const auto size = static_cast<double>(model.head_dim);
  const auto turned =
      std::min(size, model.rope_dim > 0 ? static_cast<double>(model.rope_dim) : size);
  double share = turned / size;
  if (size * share < turned) share = std::nextafter(share, 1.0);  // the reader rounds down
  fields["partial_rotary_factor"] = share;
  fields["rope_parameters"]["partial_rotary_factor"] = share;
  return fields;
}

void read_multipliers(const ConfigFile& file, ModelConfig& model) {
  model.embedding_multiplier = file.real("embedding_multiplier", 1);
  model.residual_multiplier = file.real("residual_multiplier", 1);
  model.logits_divisor = file.real("logits_scaling", 1);
  model.attention_scale = file.real("attention_multiplier", 1);
  if (model.attention_scale == 0) file.unsupported("attention_multiplier", 0);
}

Json write_multipliers(const ModelConfig& model) {
  return {{"embedding_multiplier", model.embedding_multiplier},
          {"residual_multiplier", model.residual_multiplier},
          {"logits_scaling", model.logits_divisor},
          {"attention_multiplier", attention_scale(model)}};
}

std::vector<int64_t> read_recurrent_layers(const ConfigFile& file, const char* key,
                                           int64_t layers) {
  const json types = file.get(key);
  if (!types.is_array() || std::ssize(types) != layers)
    reject(file.source(), ": ", key, " must list ", plural(layers, "layer"));
  std::vector<int64_t> recurrent;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const json& type = types[layer];
    if (type == "linear_attention" || type == "mamba") {
      recurrent.push_back(layer);
    } else if (type != "full_attention" && type != "attention") {
      file.unsupported(key, type);
    }
  }
  return recurrent;
}

Json write_recurrent_layers(const std::vector<int64_t>& recurrent, int64_t layers,
                            const char* recurrent_name, const char* attention_name) {
  std::vector<std::string> types(layers, attention_name);
  for (const int64_t layer : recurrent) types[layer] = recurrent_name;
  return {{"layer_types", types}};
}

void expect_unbounded_steps(const ConfigFile& file) {
  const json unbounded = json::array({0, {{"__float__", "Infinity"}}});
  file.require("time_step_limit", unbounded);
  file.require("mamba_dt_limit", unbounded);
}

}  // namespace conclave
