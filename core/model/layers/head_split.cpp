#include "core/model/layers/head_split.h"

#include <ATen/ops/cat.h>

#include <numeric>

#include "core/model/token_share.h"

namespace conclave {
namespace {

int64_t width_of(const std::vector<Columns>& parts) {
  return std::transform_reduce(parts.begin(), parts.end(), int64_t{0}, std::plus(),
                               std::mem_fn(&Columns::count));
}

std::vector<Tensor> slices(const Tensor& x, int64_t dimension, const std::vector<Columns>& parts) {
  std::vector<Tensor> views;
  views.reserve(parts.size());
  for (const Columns& part : parts) views.push_back(x.narrow(dimension, part.first, part.count));
  return views;
}

// Moves a tensor between the two ways to divide it: by tokens, and by pieces of the heads.
class Transposition {
 public:
  Transposition(const Batch& batch, std::vector<HeadSplit::Piece> pieces,
                const std::function<std::vector<Columns>(const HeadRange&, bool)>& columns)
      : link_(batch.share ? &batch.share->link : nullptr),
        own_(link_ ? link_->index() : 0),
        firsts_(link_ ? batch.share->firsts : std::vector<int64_t>{0, batch.inputs.numel()}),
        pieces_(std::move(pieces)) {
    for (size_t i = 0; i < pieces_.size(); ++i) {
      const HeadRange& heads = pieces_[i].heads;
      columns_.push_back(
          columns(heads, i > 0 && pieces_[i - 1].heads.first_key == heads.first_key));
    }
  }

  [[nodiscard]] std::vector<HeadRange> own_heads() const {
    std::vector<HeadRange> ranges;
    for (const auto& [heads, holder] : pieces_) {
      if (holder == own_) ranges.push_back(heads);
    }
    return ranges;
  }

  // Returns all tokens of each of the own pieces.
  [[nodiscard]] std::vector<Tensor> to_heads(const Tensor& x) const {
    std::vector<Tensor> own;
    std::vector<ContextLink::Message> sent;
    std::vector<ContextLink::Message> received;
    for (size_t i = 0; i < pieces_.size(); ++i) {
      if (pieces_[i].holder != own_) {
        sent.push_back({pieces_[i].holder, at::cat(slices(x, 1, columns_[i]), 1)});
        continue;
      }
      const Tensor& all = own.emplace_back(x.new_empty({firsts_.back(), width_of(columns_[i])}));
      Tensor own_rows = rows_of(all, own_);
      at::cat_out(own_rows, slices(x, 1, columns_[i]), 1);
      add_others(all, received);
    }
    exchange(sent, received);
    return own;
  }

  // The inverse. Columns that several pieces have are summed.
  [[nodiscard]] Tensor to_tokens(const std::vector<Tensor>& own, const Tensor& like,
                                 int64_t width) const {
    const int64_t tokens = firsts_[own_ + 1] - firsts_[own_];
    std::vector<Tensor> arrived;
    std::vector<ContextLink::Message> sent;
    std::vector<ContextLink::Message> received;
    auto next = own.begin();
    for (size_t i = 0; i < pieces_.size(); ++i) {
      if (pieces_[i].holder == own_) {
        add_others(*next, sent);
        arrived.push_back(rows_of(*next++, own_));
      } else {
        arrived.push_back(like.new_empty({tokens, width_of(columns_[i])}));
        received.push_back({pieces_[i].holder, arrived.back()});
      }
    }
    exchange(sent, received);
    Tensor x = like.new_empty({tokens, width});
    for (size_t i = 0; i < pieces_.size(); ++i) {
      for (int64_t at = 0; const auto& [first, count, is_repeat] : columns_[i]) {
        const Tensor part = arrived[i].narrow(1, std::exchange(at, at + count), count);
        is_repeat ? x.narrow(1, first, count).add_(part) : x.narrow(1, first, count).copy_(part);
      }
    }
    return x;
  }

 private:
  [[nodiscard]] Tensor rows_of(const Tensor& all, int64_t share) const {
    return all.slice(0, firsts_[share], firsts_[share + 1]);
  }

  void add_others(const Tensor& all, std::vector<ContextLink::Message>& messages) const {
    for (int64_t share = 0; share + 1 < std::ssize(firsts_); ++share) {
      if (share != own_) messages.push_back({share, rows_of(all, share)});
    }
  }

  void exchange(const std::vector<ContextLink::Message>& sent,
                const std::vector<ContextLink::Message>& received) const {
    if (link_) link_->exchange(sent, received);
  }

  const ContextLink* link_;
  int64_t own_;
  std::vector<int64_t> firsts_;
  std::vector<HeadSplit::Piece> pieces_;
  std::vector<std::vector<Columns>> columns_;  // by piece
};

Transposition of_outputs(const Batch& batch, const std::vector<HeadSplit::Piece>& pieces,
                         int64_t value_dim) {
  return {batch, pieces, [&](const HeadRange& heads, bool /*repeats_key*/) {
            return std::vector<Columns>{{heads.first * value_dim, heads.count * value_dim}};
          }};
}

int64_t holders_of(const Batch& batch) { return batch.share ? batch.share->link.count() : 1; }

}  // namespace

// A holder's heads are consecutive, and are cut where a kernel could not take them together.
std::vector<HeadSplit::Piece> HeadSplit::pieces(int64_t holders) const {
  const int64_t group = shape_.heads / shape_.key_heads;
  const int64_t unit = shape_.may_split_keys ? 1 : group;
  const int64_t units = shape_.heads / unit;
  const int64_t busy = std::min(holders, units);
  std::vector<Piece> all;
  for (int64_t i = 0, first = 0; i < busy; ++i) {
    const int64_t end = ceil_div((i + 1) * units, busy) * unit;
    while (first < end) {
      const int64_t groups = first % group == 0 && !shape_.is_by_key ? (end - first) / group : 0;
      const int64_t count =
          groups > 0 ? groups * group : std::min(end - first, group - first % group);
      all.push_back({{first, count, first / group, std::max<int64_t>(1, groups)},
                     (i + ordinal_ * (units % holders)) % holders});
      first += count;
    }
  }
  return all;
}

// For each of the own pieces it saves the input, and then what `run` returns.
Tensor HeadSplit::forward(const Tensor& input, const Batch& batch, std::vector<Tensor>& saved,
                          const Forward& run) const {
  const auto run_and_save = [&](const HeadRange& heads, const Tensor& own) {
    const std::vector<Tensor> result = run(heads, own);
    saved.push_back(own);
    saved.insert(saved.end(), result.begin(), result.end());
    return result[0];
  };
  const std::vector<Piece> all = pieces(holders_of(batch));
  if (!batch.share && all.size() == 1) return run_and_save(all[0].heads, input);
  const Transposition inputs(batch, all, shape_.columns);
  std::vector<Tensor> own = inputs.to_heads(input);
  std::ranges::transform(inputs.own_heads(), own, own.begin(), run_and_save);
  return of_outputs(batch, all, shape_.value_dim)
      .to_tokens(own, input, shape_.heads * shape_.value_dim);
}

Tensor HeadSplit::backward(const Tensor& d_output, const Batch& batch,
                           std::span<const Tensor> saved, const Backward& run) const {
  const std::vector<Piece> all = pieces(holders_of(batch));
  if (!batch.share && all.size() == 1)
    return run(all[0].heads, d_output, saved[0], saved.subspan(1));
  const Transposition inputs(batch, all, shape_.columns);
  std::vector<Tensor> own = of_outputs(batch, all, shape_.value_dim).to_heads(d_output);
  for (size_t i = 0; const HeadRange& heads : inputs.own_heads()) {
    const size_t each = saved.size() / own.size();
    own[i] = run(heads, own[i], saved[i * each], saved.subspan(i * each + 1, each - 1));
    ++i;
  }
  return inputs.to_tokens(own, d_output, shape_.input_width);
}

WeightRows::WeightRows(const Weight& whole, std::vector<Columns> rows)
    : whole_(whole), rows_(std::move(rows)), part_(whole) {
  if (!whole.defined() || width_of(rows_) == whole.value.size(0)) return;
  part_.value = at::cat(slices(whole.value, 0, rows_));
  if (whole.is_trained()) part_.grad = whole.grad.new_zeros(part_.value.sizes());
}

void WeightRows::return_gradient() const {
  if (!part_.is_trained() || part_.grad.is_same(whole_.grad)) return;
  for (int64_t at = 0; const Tensor& rows : slices(whole_.grad, 0, rows_))
    rows.add_(part_.grad.narrow(0, std::exchange(at, at + rows.size(0)), rows.size(0)));
}

}  // namespace conclave
