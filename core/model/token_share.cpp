#include "core/model/token_share.h"

#include <ATen/ops/arange.h>

namespace conclave {
namespace {

// The rows of `all`, which has one for each of the micro-batch's targets, that belong to one share.
Tensor targets_in(const TokenShare& shares, int64_t share, const Tensor& all) {
  return all.slice(0, shares.whole.targets_before(shares.first(share)),
                   shares.whole.targets_before(shares.first(share + 1)));
}

void take_trained_tokens(const TokenShare& share, int64_t first, int64_t count, Batch& own) {
  const Batch& whole = share.whole;
  own.trained_tokens = share.of_own_targets(whole.trained_tokens).sub(first);
  const int64_t earlier = whole.targets_before(first);
  own.target_slots = whole.target_slots.narrow(0, first, count).sub(earlier).clamp_min_(-1);
  std::vector<int32_t> tokens(whole.trained_on_host->begin() + earlier,
                              whole.trained_on_host->begin() + whole.targets_before(first + count));
  for (int32_t& token : tokens) token -= static_cast<int32_t>(first);
  own.trained_on_host = std::make_shared<std::vector<int32_t>>(std::move(tokens));
}

}  // namespace

Tensor TokenShare::of_all_targets(const Tensor& own) const {
  Tensor all = own.new_empty({whole.targets.numel()});
  std::vector<ContextLink::Message> sent;
  std::vector<ContextLink::Message> received;
  for (int64_t other = 0; other < link.count(); ++other) {
    if (other == link.index()) continue;
    sent.push_back({other, own});
    received.push_back({other, targets_in(*this, other, all)});
  }
  of_own_targets(all).copy_(own);
  link.exchange(sent, received);
  return all;
}

Tensor TokenShare::of_own_targets(const Tensor& all) const {
  return targets_in(*this, link.index(), all);
}

Batch own_share(const Batch& whole, const ContextLink* link, int64_t token_block) {
  const int64_t tokens = whole.inputs.numel();
  if (!link || tokens == 0) return whole;
  const int64_t block = std::max<int64_t>(1, token_block);
  const auto share = std::make_shared<TokenShare>(TokenShare{*link, whole});
  for (int64_t i = 0; i <= link->count(); ++i) {
    const int64_t blocks = ceil_div(i * ceil_div(tokens, block), link->count());
    share->firsts.push_back(std::min(tokens, blocks * block));
  }
  const int64_t first = share->first(link->index());
  const int64_t count = share->size(link->index());
  Batch own = whole;
  own.share = share;
  own.repeats = nullptr;
  own.first_token += first;
  own.inputs = whole.inputs.flatten().narrow(0, first, count).view({1, count});
  own.positions =
      whole.positions.defined()
          ? whole.positions.narrow(0, first, count)
          : at::arange(first, first + count, whole.inputs.options()).remainder_(whole.length());
  if (whole.targets.defined())
    own.targets = share->of_own_targets(whole.targets.flatten()).unsqueeze(0);
  if (whole.losses.defined()) own.losses = share->of_own_targets(whole.losses);
  if (whole.trained_on_host) take_trained_tokens(*share, first, count, own);
  return own;
}

}  // namespace conclave
