#pragma once

#include "core/data/batch_source.h"
#include "core/kernels/ops/rows.h"
#include "core/model/layers/dispatcher.h"

namespace conclave {

class Device;

// Documents that start alike, as the samples of a prompt and the sides of a pair do, have the same
// activations there unless the pass is random. So the experts need only the U distinct ones of a
// micro-batch's N tokens. The first of a kind stands for the rest, and takes their gradients.
struct RepeatedTokens {
  // Compares each document with the one before it. Null if too few tokens repeat to pay for it.
  static std::shared_ptr<const RepeatedTokens> find(const Documents& documents,
                                                    const Device& device);

  // A handle for all N tokens, which sends the U. It must not outlive this or `kernel`.
  [[nodiscard]] std::unique_ptr<DispatchHandle> plan(const Dispatcher& dispatcher,
                                                     const Choices& choices,
                                                     const RowsKernel& kernel) const;

  // All are int32.
  Tensor distinct;      // [U, 1]: the first token of each kind
  Tensor places;        // [N, 1]: each token's kind
  Tensor first_places;  // [N, 1]: likewise, but -1 for a token that repeats
};

}  // namespace conclave
