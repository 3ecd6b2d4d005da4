#pragma once

// Each operation as a differentiable expression in plain ATen.

#include <functional>

#include "core/kernels/kernels.h"

namespace conclave::reference {

// An fp32 tensor shaped like `like`, [N, width], with a counter-based random number in each
// element.
Tensor random_like(const Tensor& like, const RandomSite& site,
                   const std::function<float(uint64_t key, uint64_t counter)>& draw);

// A quantised weight's values, in `type`. Any other weight is returned as it is.
Weight decoded(const Weight& weight, at::ScalarType type);
// The values, which are on any device, as a frozen weight in that format.
Weight quantised(const Tensor& values, ElementType format);

Tensor project(const Tensor& x, const Tensor& weight, const Tensor& bias);

// Normalises over the last dimension, in fp32.
Tensor rms_norm(const Tensor& x, const Tensor& gamma, float eps);

Tensor drop(const Tensor& x, const Dropout& dropout);

// Each [sequences, heads, T, h], after QK norm and RoPE.
struct Heads {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

Heads split_heads(const Tensor& qkv, const AttentionSpec& spec);

// Causal attention, [N, H·value_dim]. The queries belong to the last positions of the keys.
Tensor attend(const Heads& heads, const AttentionSpec& spec);

// Both of those, on each sequence or document by itself.
Tensor self_attention(const Tensor& qkv, const AttentionSpec& spec);

// A recurrent layer on the next tokens of one sequence. It replaces the tensors of `state`.
Tensor recur(const Tensor& projected, const RecurrentCall& call, RecurrentState& state);
// That, on each sequence or document by itself.
Tensor recur(const Tensor& projected, const RecurrentCall& call);

Routing route(const Tensor& logits, const RouterSpec& spec);

Tensor apply_experts(const ExpertBatch& batch, const ExpertWeights& weights);

Tensor cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, float cap);

// The fp32 master weights of a shard, however it keeps them.
Tensor master_of(const AdamWShard& shard);
// Stores them. It keeps the magnitude of the second moment.
void set_master(const AdamWShard& shard, const Tensor& master);
Tensor master_of(const MuonShard& shard);
void set_master(const MuonShard& shard, const Tensor& master);

// Muon's orthogonalisation of each matrix of a stack, as MuonKernel::orthogonalise describes it.
Tensor newton_schulz(const Tensor& stack);

}  // namespace conclave::reference
