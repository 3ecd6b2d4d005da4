#pragma once

#include "core/util/random.h"

namespace conclave {

// What the layers need to know about one micro-batch's trip through the model.
struct Pass {
  int64_t length;  // T
  // Training only. Without a step key there is no dropout and no router noise.
  const int64_t* step_key = nullptr;
  int64_t first_token = 0;
  float layer_loss_share = 0;  // 1 / (layers × micro-batches in the step)

  enum class Use : std::uint8_t { embedding_dropout, attention_dropout, moe_dropout, router_noise };

  [[nodiscard]] RandomSite random(int64_t layer, Use use) const {
    return {step_key, static_cast<uint64_t>(layer) * 4 + static_cast<uint64_t>(use), first_token};
  }

  [[nodiscard]] Dropout dropout(double probability, int64_t layer, Use use) const {
    return {step_key ? static_cast<float>(probability) : 0.0F, random(layer, use)};
  }
};

}  // namespace conclave
