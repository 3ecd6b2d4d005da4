#include "core/kernels/ops/attention.h"

#include "core/kernels/reference/formulas.h"

namespace conclave {

void AttentionKernel::append(const Tensor& qkv, const AttentionSpec& spec,
                             const KeyValueCache& cache) const {
  const reference::Heads heads = reference::split_heads(qkv, spec);
  cache.keys.slice(2, -spec.length).copy_(heads.keys);
  cache.values.slice(2, -spec.length).copy_(heads.values);
}

Tensor AttentionKernel::attend(const Tensor& qkv, const AttentionSpec& spec,
                               const KeyValueCache& cache) const {
  return reference::attend({reference::split_heads(qkv, spec).queries, cache.keys, cache.values},
                           spec);
}

}  // namespace conclave
