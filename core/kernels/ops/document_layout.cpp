#include "core/kernels/ops/document_layout.h"

#include <numeric>

#include "core/kernels/ops/attention.h"
#include "core/kernels/ops/rows.h"

namespace conclave {
namespace {

// Padding comes after a document, so causal attention keeps it from every real token.
class ByGroup final : public AttentionKernel {
 public:
  ByGroup(std::shared_ptr<const AttentionKernel> whole, std::shared_ptr<const RowsKernel> rows)
      : whole_(std::move(whole)), rows_(std::move(rows)) {}

  // It saves the padded input, and then for each group its output and what its call has saved.
  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    if (!spec.documents) return whole_->forward(qkv, spec);
    const Tensor padded = rows_->gather_sum(qkv, spec.documents->to_padded);
    const Tensor output = qkv.new_empty({padded.size(0), spec.heads * spec.value_dim});
    std::vector saved{padded};
    for_each_group(spec, [&](const AttentionSpec& own, int64_t first, int64_t count) {
      const AttentionOutput attended = whole_->forward(padded.narrow(0, first, count), own);
      output.narrow(0, first, count).copy_(attended.output);
      saved.push_back(attended.output);
      saved.insert(saved.end(), attended.saved.begin(), attended.saved.end());
    });
    return {rows_->gather_sum(output, spec.documents->from_padded), saved};
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const AttentionOutput& attended,
                  const AttentionSpec& spec) const override {
    if (!spec.documents) return whole_->backward(d_output, qkv, attended, spec);
    const Tensor& padded = attended.saved[0];
    const Tensor upstream = rows_->gather_sum(d_output, spec.documents->to_padded);
    const Tensor d_padded = padded.new_empty(padded.sizes());
    const int64_t each = (std::ssize(attended.saved) - 1) / std::ssize(spec.documents->groups);
    auto next = attended.saved.begin() + 1;
    for_each_group(spec, [&](const AttentionSpec& own, int64_t first, int64_t count) {
      d_padded.narrow(0, first, count)
          .copy_(whole_->backward(upstream.narrow(0, first, count), padded.narrow(0, first, count),
                                  {*next, {next + 1, next + each}}, own));
      next += each;
    });
    return rows_->gather_sum(d_padded, spec.documents->from_padded);
  }

  std::string choose_back_end(const Tensor& qkv, const AttentionSpec& spec) const override {
    return whole_->choose_back_end(qkv, spec);
  }

 private:
  static void for_each_group(
      const AttentionSpec& spec,
      const std::function<void(const AttentionSpec&, int64_t first, int64_t count)>& task) {
    AttentionSpec own = spec;
    own.documents = nullptr;
    for (int64_t first = 0; const auto& [length, documents] : spec.documents->groups) {
      own.length = length;
      task(own, first, length * documents);
      first += length * documents;
    }
  }

  std::shared_ptr<const AttentionKernel> whole_;
  std::shared_ptr<const RowsKernel> rows_;
};

}  // namespace

// A document joins a group if it fills two thirds of its length. The shortest share one group,
// since a fused kernel works in tiles of about that size anyway.
DocumentLayout::DocumentLayout(std::vector<int64_t> document_lengths,
                               const std::function<Tensor(const std::vector<int32_t>&)>& upload)
    : lengths(std::move(document_lengths)) {
  constexpr int64_t tile = 64;
  std::vector<int32_t> firsts{0};
  std::vector<int32_t> within;
  for (const int64_t length : lengths) {
    for (int32_t i = 0; i < length; ++i) within.push_back(i);
    firsts.push_back(static_cast<int32_t>(within.size()));
  }
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t document) { return lengths[document]; });
  std::vector<int32_t> tokens;
  std::vector<int32_t> rows(within.size());
  for (const int64_t document : order) {
    const int64_t length = lengths[document];
    if (groups.empty() || (groups.back().length > tile && 3 * length < 2 * groups.back().length)) {
      groups.push_back({length, 0});
    }
    ++groups.back().documents;
    for (int32_t i = 0; i < groups.back().length; ++i) {
      if (i < length) rows[firsts[document] + i] = static_cast<int32_t>(tokens.size());
      tokens.push_back(i < length ? firsts[document] + i : -1);
    }
  }

  std::vector<int32_t> all;
  std::vector<int64_t> sizes;
  for (const std::vector<int32_t>* part : {&firsts, &within, &tokens, &rows}) {
    all.insert(all.end(), part->begin(), part->end());
    sizes.push_back(std::ssize(*part));
  }
  const std::vector<Tensor> parts = upload(all).split_with_sizes(sizes);
  starts = parts[0];
  positions = parts[1];
  to_padded = parts[2].unsqueeze(1);
  from_padded = parts[3].unsqueeze(1);
}

std::shared_ptr<const AttentionKernel> attention_by_group(
    std::shared_ptr<const AttentionKernel> whole, std::shared_ptr<const RowsKernel> rows) {
  return std::make_shared<ByGroup>(std::move(whole), std::move(rows));
}

}  // namespace conclave
