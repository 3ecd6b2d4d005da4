#include "core/model/catalogue.h"

#include <algorithm>
#include <numeric>

#include "core/util/random.h"
#include "core/util/text.h"

namespace conclave {

int64_t ParameterInfo::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string layer_prefix(int64_t layer) { return concat("layers.", layer, "."); }

Catalogue list_parameters(const ModelConfig& model, const MoeConfig& moe) {
  Catalogue all;
  int64_t unit = 0;
  const auto random = [&](std::string name, std::vector<int64_t> shape,
                          ParameterKind kind = ParameterKind::matrix) {
    all.push_back(
        {std::move(name), std::move(shape), kind, 0, 0, kind == ParameterKind::router ? 0 : unit});
    all.back().random_count = all.back().size();
  };
  const auto vector = [&](std::string name, int64_t size, float value) {
    all.push_back({std::move(name), {size}, ParameterKind::vector, 0, value, 0});
  };
  const auto tally = [&](std::string name, float value) {
    vector(std::move(name), moe.num_experts, value);
    all.back().is_learned = false;
  };
  const int64_t dim = model.emb_dim;
  const int64_t experts = moe.num_experts;
  const int64_t qkv_width = (model.num_heads + 2 * model.num_kv_heads) * model.head_dim;
  const int64_t up_width = moe.expert_dim * (moe.activation == Activation::swiglu ? 2 : 1);

  random("token_embedding", {model.vocab_size, dim});
  if (model.positions == Positions::learned) {
    random("position_embedding", {model.context_length, dim});
  }
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    const std::string prefix = layer_prefix(layer);
    unit = layer_unit(layer);
    vector(prefix + "attention_norm", dim, 1);
    random(prefix + "attention.qkv", {qkv_width, dim});
    if (model.qkv_bias) vector(prefix + "attention.qkv_bias", qkv_width, 0);
    if (model.qk_norm) {
      vector(prefix + "attention.query_norm", model.head_dim, 1);
      vector(prefix + "attention.key_norm", model.head_dim, 1);
    }
    random(prefix + "attention.output", {dim, model.num_heads * model.head_dim});
    vector(prefix + "moe_norm", dim, 1);
    random(prefix + "moe.router", {experts * (moe.use_noisy_top_k ? 2 : 1), dim},
           ParameterKind::router);
    all.back().random_count = experts * dim;  // the noise rows start at zero
    if (moe.selection_bias) tally(prefix + "moe.selection_bias", 0);
    if (moe.balance_counts == BalanceCounts::previous_step) {
      tally(prefix + "moe.load_shares", 1.0F / static_cast<float>(experts));
    }
    if (moe.shared_experts > 0) {
      random(prefix + "moe.shared.up", {moe.shared_experts * up_width, dim});
      random(prefix + "moe.shared.down", {dim, moe.shared_experts * moe.expert_dim});
    }
    random(prefix + "moe.experts.up", {experts, up_width, dim}, ParameterKind::expert);
    random(prefix + "moe.experts.down", {experts, dim, moe.expert_dim}, ParameterKind::expert);
  }
  unit = layer_unit(model.num_layers);
  vector("final_norm", dim, 1);
  if (!model.tie_embeddings) random("head", {model.vocab_size, dim});
  return all;
}

ParameterCounts count_parameters(const ModelConfig& model, const MoeConfig& moe) {
  ParameterCounts counts;
  for (const ParameterInfo& info : list_parameters(model, moe)) {
    if (info.is_learned) counts.total += info.size();
    if (info.kind == ParameterKind::expert) counts.in_experts += info.size();
  }
  counts.active =
      counts.total - counts.in_experts / moe.num_experts * (moe.num_experts - moe.top_k);
  return counts;
}

Flops flops_per_token(const ModelConfig& model, const MoeConfig& moe) {
  Flops flops{
      .attention = 6 * model.num_layers * model.num_heads * model.head_dim * model.context_length,
      .head = 6 * model.vocab_size * model.emb_dim};  // tied or not
  for (const ParameterInfo& info : list_parameters(model, moe)) {
    if (!info.name.starts_with("layers.") || info.kind == ParameterKind::vector) continue;
    if (info.kind == ParameterKind::expert) {
      flops.experts += 6 * info.size() / moe.num_experts * moe.top_k;
    } else if (info.kind == ParameterKind::router) {
      flops.router += 6 * info.size();
    } else {
      (info.name.find(".moe.") == std::string::npos ? flops.attention : flops.experts) +=
          6 * info.size();
    }
  }
  return flops;
}

void RandomWeights::read(const std::string& name, int64_t start, std::span<float> out) const {
  constexpr float deviation = 0.02F;
  const ParameterInfo& info = *std::ranges::find(catalogue_, name, &ParameterInfo::name);
  const uint64_t key = hash_text(random_key(seed_, RandomUse::weights), name);
  const int64_t count = std::ssize(out);
#pragma omp parallel for default(none) shared(out, info, key, start, count, deviation)
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = start + i;
    out[i] = index < info.random_count ? deviation * random_normal(key, index) : info.constant;
  }
}

}  // namespace conclave
