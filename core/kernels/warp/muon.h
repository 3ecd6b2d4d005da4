#pragma once

// Muon's passes before and after the orthogonalisation. Each warp handles one span of a flat shard.

#include "core/kernels/ops/muon_spec.h"
#include "core/kernels/warp/adamw.h"

namespace conclave::warp {

constexpr int64_t muon_span = 4 * column_span;

// See MuonKernel::advance.
struct MuonAdvance {
  int64_t size;
  float clip_norm;
  const AdamWStep* step;
  const float* norm;
  Gradient grad;
  Array momentum;
  Array direction;
  bool has_bf16_momentum;
  RoundingSite site;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const uint32_t key = site.key + step->rounding_key;
    const bool usable = is_usable(*norm);
    const float clip = clip_factor(*norm, clip_norm);
    for_each_pack_in_span(warp, muon_span, size, lanes, [&](int64_t at, int64_t count) {
      const Pack ahead = usable ? advance(grad.load(at, count) * clip, key, at, count) : Pack{};
      direction.store(at, count, ahead);
      grad.clear(at, count);
    });
  }

  [[nodiscard]] CONCLAVE_PORTABLE Pack advance(const Pack& g, uint32_t key, int64_t at,
                                               int64_t count) const {
    Pack mean = momentum.load(at, count);
    mean = mean + (g - mean) * muon_new_share;
    const Pack ahead = mean + (g - mean) * muon_new_share;
    if (has_bf16_momentum) {
      mean = make_pack([&](int i) {
        const uint32_t index = site.first_index + static_cast<uint32_t>(at + i);
        return same_bits<float>(
            round_stochastically(same_bits<uint32_t>(mean[i]), rounding_noise(key, index)));
      });
    }
    momentum.store(at, count, mean);
    return ahead;
  }
};

// See MuonKernel::apply.
struct MuonApply {
  int64_t size;
  float weight_decay;
  const AdamWStep* step;
  const float* norm;
  Array direction;
  Array value;
  LowBits low_bits;  // its data may be null

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    if (!is_usable(*norm)) return;
    const float lr = step->lr;
    for_each_pack_in_span(warp, muon_span, size, lanes, [&](int64_t at, int64_t count) {
      const auto moved = [&](const Pack& weight) {
        return weight * (1 - lr * weight_decay) - direction.load(at, count) * lr;
      };
      Pack weight = value.load(at, count);
      if (!low_bits.data) return value.store(at, count, moved(weight));
      LowBits::Halves low = low_bits.load(at, count);
      weight = moved(make_pack([&](int i) {
        return same_bits<float>(join_unmarked(same_bits<uint32_t>(weight[i]), low.bits[i]));
      }));
      CONCLAVE_UNROLL
      for (int i = 0; i < pack_size; ++i) {
        const SplitWeight<uint32_t> split = split_unmarked(same_bits<uint32_t>(weight[i]));
        weight[i] = same_bits<float>(split.rounded);
        low.bits[i] = static_cast<uint16_t>(split.low);
      }
      value.store(at, count, weight);
      low_bits.store(at, count, low);
    });
  }
};

}  // namespace conclave::warp
