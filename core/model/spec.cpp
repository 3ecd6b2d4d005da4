#include "core/model/spec.h"

#include <algorithm>

#include "core/model/base_format.h"
#include "core/model/lora/adapter_spec.h"
#include "core/optim/optimizer.h"
#include "core/util/text.h"

namespace conclave {
namespace {

template <class Variant>
struct MixerKinds;

template <class... Kinds>
struct MixerKinds<std::variant<Kinds...>> {
  static MixerSpec at(const ModelConfig& model, int64_t layer) {
    MixerSpec chosen;
    const auto take = [&](const auto& claimed) {
      if (claimed) chosen = *claimed;
    };
    (take(Kinds::at(model, layer)), ...);
    return chosen;
  }

  static void check(const ModelConfig& model, const KeyConflict& conflict) {
    (Kinds::check(model, conflict), ...);
  }
};

BlockSpec describe_block(const Config& config, int64_t layer) {
  const ModelConfig& model = config.model;
  const auto is_in = [&](const auto& layers) { return std::ranges::binary_search(layers, layer); };
  BlockSpec block;
  if (!is_in(model.feed_forward_only_layers)) block.mixer = MixerKinds<MixerSpec>::at(model, layer);
  if (is_in(model.dense_layers)) {
    block.feed_forward =
        MlpSpec{model.emb_dim, model.dense_width(), config.moe.activation, config.moe.expert_bias};
  } else if (!is_in(model.mixer_only_layers)) {
    block.feed_forward = MoeSpec{config.moe, model.emb_dim, model.norm_eps};
  }
  return block;
}

void declare_block(const BlockSpec& block, int64_t layer, const ModelConfig& model,
                   Catalogue& catalogue) {
  const BlockNames names(layer);
  const auto under = [&](const std::string& prefix) {
    return Declarer{catalogue, prefix, layer_unit(layer)};
  };
  const auto declare = [&](const auto& spec, const std::string& prefix, const std::string& half) {
    under(names.block).norm(half + "_norm", model.emb_dim);
    spec.declare(under(prefix));
    if (model.post_norms) under(names.block).norm(half + "_output_norm", model.emb_dim);
  };
  if (block.mixer)
    std::visit([&](const auto& spec) { declare(spec, names.mixer, "attention"); }, *block.mixer);
  if (const auto* moe = std::get_if<MoeSpec>(&block.feed_forward))
    declare(*moe, names.feed_forward, "moe");
  if (const auto* dense = std::get_if<MlpSpec>(&block.feed_forward))
    declare(*dense, names.dense, "moe");
  if (model.layer_scalars) under(names.block).vector("scalar", 1, 1).is_learned = false;
}

void center_norms(Catalogue& parameters) {
  for (ParameterInfo& info : parameters) {
    info.is_zero_centered = info.is_norm;
    if (info.is_norm) info.initial = filled_with(0);
  }
}

// Parts that recur for each head are one projection, as in published models.
void list_projections(Catalogue& parameters) {
  for (ParameterInfo& info : parameters) {
    if (info.is_frozen || !info.is_projection) continue;
    if (std::ranges::count(info.parts, info.parts[0].name, &ParameterPart::name) > 1) {
      info.projections = {info.shape[info.shape.size() - 2]};
    } else {
      for (const ParameterPart& part : info.parts) info.projections.push_back(part.rows);
    }
  }
}

}  // namespace

void check_mixers(const ModelConfig& model, const KeyConflict& conflict) {
  MixerKinds<MixerSpec>::check(model, conflict);
}

BlockNames::BlockNames(int64_t layer)
    : block(concat("layers.", layer, ".")),
      mixer(block + "attention."),
      feed_forward(block + "moe."),
      dense(block + "mlp.") {}

ModelSpec::ModelSpec(const Config& config) : model(config.model), lora(config.lora) {
  const Declarer embeddings{parameters, "", 0};
  embeddings.matrix("token_embedding", {model.vocab_size, model.emb_dim});
  if (model.positions == Positions::learned) {
    embeddings.matrix("position_embedding", {model.context_length, model.emb_dim});
  }
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    const BlockSpec& block = blocks.emplace_back(describe_block(config, layer));
    if (std::holds_alternative<MoeSpec>(block.feed_forward)) moe_layers.push_back(layer);
    declare_block(block, layer, model, parameters);
  }
  const Declarer head{parameters, "", layer_unit(model.num_layers)};
  head.norm("final_norm", model.emb_dim);
  if (!model.tie_embeddings) head.matrix("head", {model.vocab_size, model.emb_dim});
  if (model.zero_centered_norms) center_norms(parameters);
  add_adapters(lora, parameters);
  assign_formats(lora, parameters);
  list_projections(parameters);
  assign_optimizer(config.optimizer.name, parameters);
}

LayerCost ModelSpec::block_cost(int64_t layer, bool on_gpu) const {
  const BlockSpec& block = blocks[layer];
  const int64_t after = model.post_norms ? model.emb_dim : 0;
  LayerCost cost;
  // A layer's norm saves its output and the fp32 residual stream, and one after it saves its input.
  const auto add = [&](const auto& spec) {
    cost += spec.cost_per_token(on_gpu);
    cost += {.saved = model.emb_dim + after, .saved_fp32 = model.emb_dim};
  };
  if (block.mixer) std::visit(add, *block.mixer);
  const auto* routed = std::get_if<MoeSpec>(&block.feed_forward);
  if (routed) add(*routed);
  if (const auto* dense = std::get_if<MlpSpec>(&block.feed_forward)) add(*dense);
  if (block.has_feed_forward()) cost.never_dropped += after;
  // A GPU's experts keep the narrow activations of both their adapters, in rows of whole 16 bytes.
  if (routed && on_gpu && lora.adapts(LoraTarget::experts)) {
    cost.saved_by_experts += routed->top_k * 2 * round_up(lora.rank, 8);
  }
  return cost;
}

ParameterCounts ModelSpec::counts() const {
  ParameterCounts counts;
  for (const ParameterInfo& info : parameters) {
    const bool is_adapter = info.role != ParameterRole::base;
    if (info.is_learned) (is_adapter ? counts.adapters : counts.total) += info.size();
    if (info.is_learned && !info.is_frozen) counts.trained += info.size();
    if (info.kind != ParameterKind::expert) continue;
    (is_adapter ? counts.adapters_in_experts : counts.in_experts) += info.size();
  }
  counts.active = counts.total;
  for (const int64_t layer : moe_layers)
    counts.active -= block_cost(layer, false).unused_parameters;
  return counts;
}

Flops ModelSpec::flops_per_token() const {
  Flops sum;
  for (const Flops& flops : flops_by_unit()) sum += flops;
  return sum;
}

std::vector<Flops> ModelSpec::flops_by_unit() const {
  const bool is_base_frozen = std::ranges::any_of(parameters, &ParameterInfo::is_frozen);
  std::vector<Flops> units(1);
  for (int64_t layer = 0; layer <= model.num_layers; ++layer) {
    const LayerCost cost =
        layer < model.num_layers
            ? block_cost(layer, false)
            : LayerCost{.flops = {.head = flops_per_weight * model.vocab_size * model.emb_dim}};
    Flops& flops = units.emplace_back(cost.flops);
    if (!is_base_frozen) continue;
    // A frozen weight is in two products, and not three.
    flops.attention -= (flops.attention - cost.score_flops) / 3;
    for (int64_t* part : {&flops.router, &flops.routed_experts, &flops.shared_experts, &flops.head})
      *part -= *part / 3;
  }
  for (const ParameterInfo& info : parameters) {
    if (!info.has_adapter()) continue;
    const int64_t sides =
        std::ssize(adapter_rows(info)) * info.shape.back() + info.shape[info.shape.size() - 2];
    const int64_t each = flops_per_weight * lora.rank * sides;
    Flops& flops = units[info.used_in];
    if (info.kind == ParameterKind::expert) {
      flops.routed_experts += each * moe(moe_layers[0]).top_k;
    } else {
      (info.lora_target == LoraTarget::attention ? flops.attention : flops.shared_experts) += each;
    }
  }
  return units;
}

Catalogue ModelSpec::parameters_of(const ModelPart& part) const {
  Catalogue own;
  for (const ParameterInfo& info : parameters) {
    const bool is_head = info.name.starts_with(head_name());
    const bool is_used_here = is_head && (part.has_head || part.helps_with_head());
    if (!part.has_unit(info.used_in) && !is_used_here) continue;
    own.push_back(info);
    if (!is_head || part == whole() || !(model.tie_embeddings || part.lent_head > 0)) continue;
    // Two stages sum its gradient once both have finished, which is when unit 0's is summed.
    own.back().spans_stages = true;
    own.back().unit = 0;
  }
  return own;
}

RandomWeights initial_weights(const Config& config) {
  return {ModelSpec(config).parameters, static_cast<uint64_t>(config.seed)};
}

}  // namespace conclave
