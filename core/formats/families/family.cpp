#include "core/formats/families/family.h"

#include "core/fields.h"
#include "core/formats/gguf/architecture.h"
#include "core/model/layers/attention/rope_spec.h"

namespace conclave {
namespace {

// Export takes the first that fits, so the stock classes come before our own.
const std::vector<Family>& families() {
  static const std::vector all{qwen3_moe_family(),
                               qwen3_family(),
                               llama_family(),
                               mixtral_family(),
                               granite_moe_family(),
                               olmoe_family(),
                               qwen2_moe_family(),
                               glm4_moe_family(),
                               deepseek_v3_family(),
                               gpt_oss_family(),
                               qwen3_5_moe_family(),
                               qwen3_5_family(),
                               qwen3_next_family(),
                               gemma4_family(),
                               gemma4_dense_family(),
                               nemotron_h_family(),
                               nemotron_h_dense_family(),
                               granite_hybrid_family(),
                               granite_hybrid_dense_family(),
                               glm4_moe_lite_family(),
                               minimax_m2_family(),
                               qwen2_family(),
                               mistral_family(),
                               granite_family(),
                               conclave_family()};
  return all;
}

// Only the settings that the kind of scaling uses.
RopeConfig effective_rope(const RopeConfig& rope) {
  if (rope.scaling == RopeScaling::none) return {};
  if (rope.scaling == RopeScaling::linear) return {rope.scaling, rope.factor};
  if (rope.scaling == RopeScaling::llama3) {
    return {rope.scaling, rope.factor, rope.original_context, rope.low_freq_factor,
            rope.high_freq_factor};
  }
  RopeConfig used = rope;
  const RopeConfig usual;
  used.low_freq_factor = usual.low_freq_factor;
  used.high_freq_factor = usual.high_freq_factor;
  return used;
}

RecurrentConfig effective_recurrence(const ModelConfig& model) {
  RecurrentConfig used = model.recurrent;
  if (used.delta_layers.empty() && used.mamba_layers.empty()) return {};
  const RecurrentShape shape = RecurrentSpec::shape_of(model, Recurrence::delta);
  used.heads = shape.heads;
  used.key_heads = shape.key_heads;
  used.key_dim = shape.key_dim;
  used.value_dim = shape.value_dim;
  return used;
}

// The values of the keys, with one spelling for each effect.
Json effective_values(Config config) {
  ModelConfig& model = config.model;
  MoeConfig& moe = config.moe;
  FullAttentionConfig& full = model.full;
  if (full.head_dim == model.head_dim) full.head_dim = 0;
  if (full.kv_heads == model.num_kv_heads) full.kv_heads = 0;
  if (full.rope_theta == model.rope_theta) full.rope_theta = 0;
  if (const double scale = attention_scale(model); full.head_dim == 0) {
    model.attention_scale = 0;
    if (std::abs(scale / attention_scale(model) - 1) > 1e-9) model.attention_scale = scale;
  }
  model.recurrent = effective_recurrence(model);
  if (model.positions != Positions::rope) model.rope_theta = ModelConfig().rope_theta;
  model.rope = effective_rope(model.rope);
  if (model.rope_dim == model.head_dim) model.rope_dim = 0;
  if (model.value_dim == model.head_dim) model.value_dim = 0;
  if (!model.qk_norm) model.qk_norm_scope = NormScope::head;
  if (std::ssize(model.full_attention_layers) == model.num_layers) model.sliding_window = 0;
  if (model.sliding_window == 0 && full == FullAttentionConfig())
    model.full_attention_layers.clear();
  model.dense_dim = model.dense_layers.empty() ? 0 : model.dense_width();

  if (moe.top_groups == moe.num_groups) moe.top_groups = moe.num_groups = 1;
  if (moe.top_k == moe.num_experts && moe.scoring == Scoring::softmax) moe.normalize_top_k = true;
  const int64_t shared = moe.shared_width();
  const bool is_whole = shared % moe.expert_dim == 0;
  moe.shared_experts = is_whole ? shared / moe.expert_dim : 1;
  moe.shared_dim = is_whole ? 0 : shared;
  return values_by_key(config);
}

bool has_whole_mamba_expansion(const ModelConfig& model) {
  return model.recurrent.mamba_layers.empty() ||
         RecurrentSpec::shape_of(model, Recurrence::mamba).value_width() % model.emb_dim == 0;
}

std::string key_is(std::string_view key, const Json& value) {
  return concat(key, " is ", value.is_string() ? value.get<std::string>() : to_line(value));
}

std::string lost_in_gguf(const Family& family, const Config& config) {
  const Json values = effective_values(config);
  for (const auto& [key, only] : family.gguf.fixed) {
    const Json& value = values.at(std::string(key));
    if (value != only) return key_is(key, value);
  }
  return setting_that_llama_cpp_lacks(family.gguf.architecture, config);
}

}  // namespace

const Family* find_family(std::string_view model_type) {
  const auto found = std::ranges::find(families(), model_type, &Family::model_type);
  return found == families().end() ? nullptr : &*found;
}

std::string published_families() {
  std::string names;
  for (const Family& family : families()) {
    if (!family.modelling_file) names += concat(names.empty() ? "" : ", ", family.model_type);
  }
  return names;
}

const Family& family_of(const ConfigFile& file) {
  const std::string model_type = file.get("model_type", "");
  // Kimi K2 has a name of its own for DeepSeek-V3's class.
  if (const Family* family = find_family(model_type == "kimi_k2" ? "deepseek_v3" : model_type)) {
    const bool is_dense = family->is_dense && family->is_dense(file);
    return is_dense ? *find_family(model_type + "_dense") : *family;
  }
  reject(file.source(), ": model_type is \"", model_type.substr(0, 80),
         "\". Choose a model of a family that Conclave reads: ", published_families());
}

std::string changed_setting(const Config& config, const Config& other) {
  const Json ours = effective_values(config);
  const Json theirs = effective_values(other);
  for (const auto& [key, value] : ours.items()) {
    if (role_of(key) == KeyRole::inference && value != theirs.at(key)) return key_is(key, value);
  }
  return "";
}

std::string lost_setting(const Family& family, const Config& config) {
  const ConfigFile written(nlohmann::json(family.write_config(config)), "the exported config.json");
  if (std::string lost = changed_setting(config, family.read_config(written)); !lost.empty())
    return lost;
  if (family.model_type.starts_with("granitemoehybrid") && !has_whole_mamba_expansion(config.model))
    return "model.recurrent_heads times model.recurrent_value_dim is not a multiple of "
           "model.emb_dim";
  // transformers has this rule for Llama alone.
  if (family.model_type == "llama" && config.model.emb_dim % config.model.num_heads != 0) {
    return key_is("model.num_heads", config.model.num_heads) + " and does not divide model.emb_dim";
  }
  return "";
}

std::string obstacle_to_export(const Family& family, const Config& config, ExportFormat format) {
  const bool as_gguf = format == ExportFormat::gguf;
  if (as_gguf && family.gguf.architecture.empty())
    return concat("llama.cpp has no ", family.model_type);
  std::string lost = lost_setting(family, config);
  if (lost.empty() && as_gguf) lost = lost_in_gguf(family, config);
  if (lost.empty()) return "";
  return concat(lost, ", which ",
                as_gguf ? concat("llama.cpp's ", family.gguf.architecture)
                        : concat("the ", family.model_type, " class"),
                " lacks");
}

const Family& family_for(const Config& config, ExportFormat format) {
  const bool as_gguf = format == ExportFormat::gguf;
  const Family* own = find_family(config.model.family);
  for (const Family& family : families()) {
    const bool is_tried =
        own || as_gguf || family.model_type == "qwen3_moe" || family.modelling_file;
    if (is_tried && obstacle_to_export(family, config, format).empty()) return family;
  }
  const Family& nearest = !as_gguf ? families().back() : own ? *own : families().front();
  reject(as_gguf ? "GGUF" : "transformers", " cannot hold this model, because ",
         obstacle_to_export(nearest, config, format),
         as_gguf ? ", and no other architecture fits. Use --format hf" : "");
}

}  // namespace conclave
