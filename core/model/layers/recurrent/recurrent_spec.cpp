#include "core/model/layers/recurrent/recurrent_spec.h"

#include <cmath>

#include "core/util/random.h"
#include "core/util/text.h"

namespace conclave {
namespace {

float uniform_between(float least, float most, uint64_t key, int64_t index) {
  return least + (most - least) * to_uniform(random_bits(key, index));
}

// Both papers start with rates from 1 to 16, and steps whose logarithms are uniform from 0.001 to
// 0.1. So a head remembers between one token and a thousand.
float initial_log_rate(uint64_t key, int64_t index) {
  return std::log(uniform_between(1, 16, key, index));
}

float initial_decay_bias(uint64_t key, int64_t index) {
  const float step = std::exp(uniform_between(std::log(0.001F), std::log(0.1F), key, index));
  return std::log(std::expm1(step));
}

std::vector<ParameterPart> input_parts(const RecurrentShape& shape) {
  const ParameterPart channels{"qkv", shape.channels()};
  const ParameterPart gate{"gate", shape.value_width()};
  const ParameterPart decay{"decay", shape.heads};
  if (shape.is_delta()) return {channels, gate, {"strength", shape.heads}, decay};
  return {gate, channels, decay};
}

}  // namespace

RecurrentShape RecurrentSpec::shape_of(const ModelConfig& model, Recurrence rule) {
  const RecurrentConfig& keys = model.recurrent;
  const int64_t heads = keys.heads > 0 ? keys.heads : model.num_heads;
  return {.rule = rule,
          .heads = heads,
          .key_heads = keys.key_heads > 0 ? keys.key_heads : heads,
          .key_dim = keys.key_dim > 0 ? keys.key_dim : model.head_dim,
          .value_dim = keys.value_dim > 0 ? keys.value_dim : model.head_dim,
          .taps = keys.taps};
}

std::optional<RecurrentSpec> RecurrentSpec::at(const ModelConfig& model, int64_t layer) {
  const RecurrentConfig& keys = model.recurrent;
  const bool is_delta = std::ranges::binary_search(keys.delta_layers, layer);
  if (!is_delta && !std::ranges::binary_search(keys.mamba_layers, layer)) return std::nullopt;
  return RecurrentSpec{model.emb_dim,
                       shape_of(model, is_delta ? Recurrence::delta : Recurrence::mamba),
                       keys.conv_bias, keys.bias, model.norm_eps};
}

void RecurrentSpec::check(const ModelConfig& model, const KeyConflict& conflict) {
  const RecurrentConfig& keys = model.recurrent;
  if (keys.delta_layers.empty() && keys.mamba_layers.empty()) return;
  for (const int64_t layer : keys.mamba_layers) {
    if (std::ranges::binary_search(keys.delta_layers, layer))
      conflict("model.mamba_layers", concat("has layer ", layer, ", as model.delta_layers does"));
  }
  const RecurrentShape shape = shape_of(model, Recurrence::delta);
  if (shape.heads % shape.key_heads != 0) {
    conflict("model.recurrent_key_heads",
             concat("is ", shape.key_heads, ", which does not divide model.recurrent_heads (",
                    shape.heads, ")"));
  }
  const auto limit = [&](const char* key, int64_t value, int64_t most) {
    if (value > most) conflict(key, concat("is ", value, ", but must be at most ", most));
  };
  limit("model.recurrent_key_dim", shape.key_dim, most_recurrent_dim);
  limit("model.recurrent_value_dim", shape.value_dim, most_recurrent_dim);
  limit("model.recurrent_taps", shape.taps, most_taps);
}

void RecurrentSpec::declare(const Declarer& add) const {
  add.projection("input", {shape.projected_width(), width}, input_parts(shape));
  if (bias) add.vector("input_bias", shape.projected_width(), 0, input_parts(shape));
  add.matrix("conv", {shape.channels(), shape.taps}, {}, ParameterKind::router).initial =
      [bound = 1 / std::sqrt(static_cast<float>(shape.taps))](uint64_t key, int64_t index) {
        return uniform_between(-bound, bound, key, index);
      };
  if (conv_bias) add.vector("conv_bias", shape.channels(), 0);
  add.vector("log_rate", shape.heads, 0).initial = initial_log_rate;
  add.vector("decay_bias", shape.heads, 0).initial = initial_decay_bias;
  if (!shape.is_delta()) add.vector("skip", shape.heads, 1);
  add.vector("norm", shape.is_delta() ? shape.value_dim : shape.value_width(), 1);
  // PEFT refuses an adapter on Mamba's output, since its fused kernels would pass it by.
  add.projection("output", {width, shape.value_width()}).lora_target =
      shape.is_delta() ? LoraTarget::attention : LoraTarget::none;
  if (bias) add.vector("output_bias", width, 0);
}

LayerCost RecurrentSpec::cost_per_token(bool on_gpu) const {
  // The recurrence's own arithmetic, which leaves out what chunks add. A token writes to each state
  // and reads it once, or twice under the delta rule.
  const int64_t memory = shape.heads * shape.key_dim * shape.value_dim;
  const int64_t scan = flops_per_weight * (shape.is_delta() ? 3 : 2) * memory;
  const int64_t projections =
      flops_per_weight * (shape.projected_width() + shape.value_width()) * width;
  const int64_t around = shape.projected_width() + shape.value_width();
  LayerCost cost{.flops = {.attention = projections + scan},
                 .score_flops = scan,
                 .saved = around,
                 .attention_workspace = around,
                 .exchanged = around,
                 .saved_twice = shape.value_width(),
                 .cached = (shape.taps - 1) * shape.channels(),
                 .cached_fp32 = memory,
                 .replayed = on_gpu ? 0 : scan_chunk * shape.projected_width()};
  if (!on_gpu) {
    cost.saved += (shape.is_delta() ? 2 : 1) * shape.value_width();
    cost.saved_fp32 = memory / saved_state_interval;
    return cost;
  }
  // A GPU saves no more, but its backward pass has all the buffers of kernels/warp/scan.h.
  const int64_t keys = round_up(shape.key_dim, scan_chunk);
  const int64_t values = round_up(shape.value_dim, scan_chunk);
  cost.attention_workspace +=
      shape.channels() + shape.value_width() + 2 * shape.key_heads * keys +
      shape.heads * (2 * keys + 6 * values + 4 * scan_chunk + 2 * keys * values / scan_chunk);
  return cost;
}

}  // namespace conclave
