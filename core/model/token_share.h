#pragma once

#include "core/model/batch.h"

// Context parallelism, as the model sees it. A micro-batch's tokens are cut into consecutive
// shares, which are computed elsewhere, side by side. Only the mixers and the routers' losses need
// them all.

namespace conclave {

// Connects the holders of a micro-batch's shares. All of them must make the same calls in the same
// order, and each call waits for its result.
class ContextLink {
 public:
  virtual ~ContextLink() = default;

  [[nodiscard]] virtual int64_t index() const = 0;
  [[nodiscard]] virtual int64_t count() const = 0;

  // Contiguous rows, to or from another share. Those between two shares are matched in order.
  struct Message {
    int64_t share;
    Tensor rows;
  };
  virtual void exchange(const std::vector<Message>& sent,
                        const std::vector<Message>& received) const = 0;

  // Every share's tensor, stacked in order.
  [[nodiscard]] virtual Tensor gather(const Tensor& own) const = 0;
};

struct TokenShare {
  [[nodiscard]] int64_t first(int64_t share) const { return firsts[share]; }
  [[nodiscard]] int64_t size(int64_t share) const { return firsts[share + 1] - firsts[share]; }

  // From a value for each of this share's targets to one for each of the micro-batch's, and back.
  [[nodiscard]] Tensor of_all_targets(const Tensor& own) const;
  [[nodiscard]] Tensor of_own_targets(const Tensor& all) const;

  const ContextLink& link;
  Batch whole;
  std::vector<int64_t> firsts;  // each share's first token, and then the number of tokens
};

// The share of `whole` that this end of the link computes, which may be empty. Shares are whole
// blocks of `token_block`, unless that is 0. Without a link it is `whole` itself.
Batch own_share(const Batch& whole, const ContextLink* link, int64_t token_block);

}  // namespace conclave
