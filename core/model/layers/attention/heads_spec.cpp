#include "core/model/layers/attention/heads_spec.h"

namespace conclave {

void HeadsSpec::declare(const Declarer& add) const {
  if (has_sinks) add.vector("sinks", heads, 0);
  add.projection("output", {width, heads * value_dim});
  if (output_bias) add.vector("output_bias", width, 0);
}

LayerCost HeadsSpec::cost_per_token(bool on_gpu) const {
  const int64_t attended = heads * value_dim;
  // On average a token meets half the context's keys and values, or fewer within a window.
  const bool is_windowed = window > 0 && window < context_length;
  const int64_t twice_met =
      is_windowed ? 2 * window - window * window / context_length : context_length;
  const int64_t scores = flops_per_weight / 2 * twice_met * heads * (head_dim + value_dim);
  // A GPU also keeps the queries and keys after their norm and RoPE. For a window, sinks or values
  // of another size it keeps padded copies, and for a window three of each key and value.
  int64_t copies = (heads + kv_heads) * head_dim;
  if (is_windowed || has_sinks || value_dim != head_dim) {
    copies += (2 * heads + (is_windowed ? 6 : 2) * kv_heads) * head_dim;
  }
  return {.flops = {.attention = flops_per_weight * attended * width + scores},
          .score_flops = scores,
          .saved = qkv_width() + attended + (on_gpu ? copies : 0)};
}

}  // namespace conclave
