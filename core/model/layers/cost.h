#pragma once

#include <cstdint>

namespace conclave {

// The arithmetic of one token's matrix products, forward and backward. It leaves out attention's
// masked half, and any recomputation.
struct Flops {
  int64_t attention = 0;
  int64_t router = 0;
  int64_t routed_experts = 0;  // on the ranks that hold the token's experts
  int64_t shared_experts = 0;  // and dense layers: on the token's own rank
  int64_t head = 0;

  [[nodiscard]] int64_t total() const {
    return attention + router + routed_experts + shared_experts + head;
  }

  Flops& operator+=(const Flops& other) {
    attention += other.attention;
    router += other.router;
    routed_experts += other.routed_experts;
    shared_experts += other.shared_experts;
    head += other.head;
    return *this;
  }
};

// A weight costs a multiply and an add in the forward product, and in each of two backward ones.
constexpr int64_t flops_per_weight = 6;

// What one token costs in a layer. Activations are counted in elements of the compute type, unless
// their name says fp32.
struct LayerCost {
  Flops flops;
  int64_t score_flops = 0;        // the part of attention's that multiplies no weight
  int64_t unused_parameters = 0;  // in the experts that the token is not routed to
  // Kept from the forward pass for the backward pass, on the token's own rank.
  int64_t saved = 0;
  int64_t saved_fp32 = 0;
  int64_t never_dropped = 0;  // the part of `saved` that recomputation keeps too
  // On the ranks that hold its experts: kept likewise, and needed only while they run.
  int64_t saved_by_experts = 0;
  int64_t expert_workspace = 0;
  int64_t gathered_copies = 0;      // more workspace, on a GPU that uses the library's products
  int64_t unfused_copies = 0;       // more that is kept, on a GPU whose attention is in fp32
  int64_t attention_workspace = 0;  // what attention's backward pass needs while it runs
  // Where sequences are shared: the input and the output of a mixer's heads, which are traded for
  // whole sequences, and the output again, which is then kept in both forms.
  int64_t exchanged = 0;
  int64_t saved_twice = 0;

  // What generation remembers of a whole sequence, and not of one token.
  int64_t cached = 0;
  int64_t cached_fp32 = 0;
  int64_t replayed = 0;  // more of it, where it must give the bits of training

  LayerCost& operator+=(const LayerCost& other) {
    flops += other.flops;
    score_flops += other.score_flops;
    unused_parameters += other.unused_parameters;
    saved += other.saved;
    saved_fp32 += other.saved_fp32;
    never_dropped += other.never_dropped;
    saved_by_experts += other.saved_by_experts;
    expert_workspace += other.expert_workspace;
    gathered_copies += other.gathered_copies;
    unfused_copies += other.unfused_copies;
    attention_workspace += other.attention_workspace;
    exchanged += other.exchanged;
    saved_twice += other.saved_twice;
    cached += other.cached;
    cached_fp32 += other.cached_fp32;
    replayed += other.replayed;
    return *this;
  }
};

}  // namespace conclave
