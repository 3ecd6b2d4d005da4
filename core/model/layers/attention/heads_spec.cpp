#include "core/model/layers/attention/heads_spec.h"

#include "core/kernels/gpu_options.h"
#include "core/kernels/ops/page_size.h"
#include "core/util/portable.h"

namespace conclave {

HeadsSpec HeadsSpec::of(const ModelConfig& whole, int64_t layer) {
  const ModelConfig model = as_in_layer(whole, layer);
  return {.width = model.emb_dim,
          .heads = model.num_heads,
          .kv_heads = model.num_kv_heads,
          .head_dim = model.head_dim,
          .value_dim = model.value_size(),
          .context_length = model.context_length,
          .window = model.sliding_window,
          .scale = attention_scale(model),
          .has_sinks = model.attention_sinks,
          .output_bias = model.output_bias,
          .has_gate = model.attention_gate,
          .rope = RopeSpec::in_layer(whole, layer)};
}

void HeadsSpec::declare(const Declarer& add) const {
  if (has_sinks) add.vector("sinks", heads, 0);
  add.projection("output", {width, heads * value_dim});
  if (output_bias) add.vector("output_bias", width, 0);
}

int64_t HeadsSpec::cached_positions() const {
  const int64_t all = round_up(context_length, page_tokens);
  return window > 0 ? std::min(all, round_up(window - 1, page_tokens) + page_tokens) : all;
}

LayerCost HeadsSpec::cost_per_token(bool on_gpu) const {
  const int64_t attended = heads * value_dim;
  // On average a token meets half the context's keys and values, or fewer within a window.
  const bool is_windowed = window > 0 && window < context_length;
  const int64_t twice_met =
      is_windowed ? 2 * window - window * window / context_length : context_length;
  const int64_t scores = flops_per_weight / 2 * twice_met * heads * (head_dim + value_dim);
  LayerCost cost{.flops = {.attention = flops_per_weight * attended * width + scores},
                 .score_flops = scores,
                 .saved = qkv_width() + (has_gate ? 2 : 1) * attended,
                 .exchanged = qkv_width() + attended,
                 .saved_twice = attended,
                 .cached = cached_positions() * kv_heads * (head_dim + value_dim)};
  if (!on_gpu) return cost;

  // A GPU also keeps the queries and keys after their norm and RoPE, and a log-sum-exp for each
  // head.
  cost.saved += (heads + kv_heads) * head_dim;
  cost.saved_fp32 = heads;
  // Flash attention's backward pass sums the queries' gradient in fp32, in a buffer with spare rows
  // for each document, and has the other two gradients for each query head.
  cost.attention_workspace = 2 * qkv_width() + 6 * heads * flash_head_size(head_dim, value_dim);
  // Without it, documents and their outputs are padded, and each query head gets its own keys and
  // values. Sinks and windows take more copies, a window three of each key and value.
  int64_t copies = qkv_width() + attended + 2 * heads * head_dim;
  if (is_windowed || has_sinks) copies += (2 * heads + (is_windowed ? 6 : 2) * kv_heads) * head_dim;
  (suits_flash(head_dim, value_dim) ? cost.unfused_copies : cost.saved) += copies;
  // Values of another size than the keys are padded, and so is the output.
  if (value_dim != head_dim) cost.saved += (heads + kv_heads) * head_dim;
  return cost;
}

}  // namespace conclave
