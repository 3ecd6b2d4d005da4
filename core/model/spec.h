#pragma once

// What a configuration's model consists of. Training, `plan`, checkpoints, import and export all
// learn its shapes and costs here, and it asks each layer for its own. It uses no tensors.

#include "core/model/layers/mixer_kinds.h"
#include "core/model/layers/moe_spec.h"

namespace conclave {

// Calls `conflict` if the keys of any kind of mixer do not fit together.
void check_mixers(const ModelConfig& model, const KeyConflict& conflict);

// One block's kinds of layer, with their settings. It may lack either layer.
struct BlockSpec {
  std::optional<MixerSpec> mixer;
  std::variant<std::monostate, MoeSpec, MlpSpec> feed_forward;

  [[nodiscard]] bool has_feed_forward() const { return feed_forward.index() > 0; }
};

// The prefixes of the names of one block's parameters.
struct BlockNames {
  explicit BlockNames(int64_t layer);

  std::string block;         // "layers.3."
  std::string mixer;         // "layers.3.attention."
  std::string feed_forward;  // "layers.3.moe."
  std::string dense;         // "layers.3.mlp."
};

struct ParameterCounts {
  int64_t total = 0;
  int64_t active = 0;  // per token: all but the experts that it is not routed to
  int64_t in_experts = 0;
  // LoRA's, which the counts above leave out.
  int64_t adapters = 0;
  int64_t adapters_in_experts = 0;
  int64_t trained = 0;  // all that are not frozen
};

struct ModelSpec {
  explicit ModelSpec(const Config& config);

  [[nodiscard]] ParameterCounts counts() const;
  [[nodiscard]] Flops flops_per_token() const;
  // By unit: none for the embeddings, then each block's, then the head's.
  [[nodiscard]] std::vector<Flops> flops_by_unit() const;

  [[nodiscard]] ModelPart whole() const { return {0, model.num_layers, true}; }
  // The parameter that gives the logits.
  [[nodiscard]] std::string head_name() const {
    return model.tie_embeddings ? "token_embedding" : "head";
  }
  [[nodiscard]] Catalogue parameters_of(const ModelPart& part) const;

  // The cost of one token in a block: its two layers and their norms.
  [[nodiscard]] LayerCost block_cost(int64_t layer, bool on_gpu) const;

  // `layer` must be one of `moe_layers`.
  [[nodiscard]] const MoeSpec& moe(int64_t layer) const {
    return std::get<MoeSpec>(blocks[layer].feed_forward);
  }

  // The entries for `moe_layers` of a list that has one for each block.
  template <class Entry>
  [[nodiscard]] std::vector<Entry> of_moe_layers(const std::vector<Entry>& by_block) const {
    std::vector<Entry> entries;
    entries.reserve(moe_layers.size());
    for (const int64_t layer : moe_layers) entries.push_back(by_block[layer]);
    return entries;
  }

  ModelConfig model;
  LoraConfig lora;
  std::vector<BlockSpec> blocks;
  std::vector<int64_t> moe_layers;  // the numbers of the blocks that have a router and experts
  // Their names, order and units decide the initial weights, the shards and the order of sums.
  Catalogue parameters;
};

// The weights that a run starts from, unless it has `train.init_from`.
RandomWeights initial_weights(const Config& config);

}  // namespace conclave
