// MiniMax-M2: Mixtral's tensors, OLMoE's QK norm, partial RoPE, and a sigmoid router with a bias.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_minimax_m2(const ConfigFile& file) {
  file.require("scoring_func", "sigmoid");
  file.require("use_routing_bias", true);
  file.require("use_qk_norm", true);
  file.require("qk_norm_type", "per_layer");
  file.require("shared_intermediate_size", 0);
  Config config =
      read_common(file, {.rope_theta = 5e6, .head_dim = 128, .kv_heads = 8, .rotary_share = 1});
  ModelConfig& model = config.model;
  const char* share = "partial_rotary_factor";
  if (file.get(share, file.section("rope_parameters").get(share)).is_null())
    model.rope_dim = file.whole("rotary_dim", 1, model.head_dim, model.head_dim);
  model.qk_norm = true;
  model.qk_norm_scope = NormScope::width;
  MoeConfig& moe = config.moe;
  read_experts(file, "num_experts", "intermediate_size", moe);
  moe.scoring = Scoring::sigmoid;
  moe.selection_bias = true;
  moe.balance_loss = BalanceLoss::none;
  return config;
}

Json write_minimax_m2(const Config& config) {
  const ModelConfig& model = config.model;
  return with_rotary_share(
      merged({write_common(config, "minimax_m2", "MiniMaxM2ForCausalLM"),
              write_experts(config.moe, "num_local_experts", "intermediate_size"),
              {{"rotary_dim", model.rotary_size()},  // servers read these three
               {"scoring_func", "sigmoid"},
               {"use_routing_bias", true}}}),
      model);
}

}  // namespace

Family minimax_m2_family() {
  std::vector<TensorNames> forms = mixtral_family().hugging_face;
  const std::string_view bias = "layers.{layer}.moe.selection_bias";
  forms[0].rows.push_back(
      {bias, "", "model.layers.{layer}.block_sparse_moe.e_score_correction_bias"});
  forms[1].rows.push_back({bias, "", "model.layers.{layer}.mlp.e_score_correction_bias"});
  return {.model_type = "minimax_m2",
          .read_config = read_minimax_m2,
          .write_config = write_minimax_m2,
          .hugging_face = forms,
          .gguf = {.architecture = "minimax-m2",
                   .names = gguf_names({gguf_attention(), gguf_feed_forward()}),
                   .needs_head = true}};
}

}  // namespace conclave
