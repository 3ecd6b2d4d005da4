#include "core/kernels/ops/experts_in_pieces.h"

#include <optional>

namespace conclave {
namespace {

struct Piece {
  ExpertBatch batch;
  int64_t first_row;
  int64_t first_result;

  [[nodiscard]] bool is_idle() const { return batch.assignments == 0; }
  [[nodiscard]] Tensor rows_of(const Tensor& all) const {
    return all.narrow(0, first_row, batch.rows.size(0));
  }

  [[nodiscard]] Tensor results_of(const Tensor& all) const {
    return all.narrow(0, first_result, batch.result_rows());
  }
};

// Splits a batch into its parts, or if it has none into pieces of this many rows. A piece may have
// no assignment.
std::vector<Piece> cut(const ExpertBatch& batch, int64_t rows, bool wants_output) {
  const bool is_full = batch.assignments == batch.experts.numel();
  std::vector<Piece> pieces;
  for (int64_t row = 0, result = 0; row < batch.rows.size(0);) {
    std::vector<BatchPart> parts;
    if (!batch.parts.empty()) parts = {batch.parts[pieces.size()]};
    const int64_t end = row + (parts.empty() ? rows : parts[0].rows);
    const Tensor experts = batch.experts.slice(0, row, end);
    const int64_t assignments = !parts.empty() ? parts[0].assignments
                                : is_full ? experts.numel()
                                          : experts.ge(0).sum().item<int64_t>();  // a host wait
    pieces.push_back({{batch.rows.slice(0, row, end), experts, batch.gates.slice(0, row, end),
                       assignments, parts, wants_output},
                      row,
                      result});
    row = end;
    result += pieces.back().batch.result_rows();
  }
  return pieces;
}

// When a batch is split. With neither, it is if it has several parts.
struct Limits {
  int64_t share = 0;  // past twice this many assignments; the pieces then save no activations
  int64_t block = 0;  // past this many rows, if it has no parts
};

class InPieces final : public ExpertsKernel {
 public:
  InPieces(std::shared_ptr<const ExpertsKernel> whole, Limits limits)
      : whole_(std::move(whole)), share_(limits.share), block_(limits.block) {}

  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    if (fits(batch)) return whole_->forward(batch, weights);
    if (share_ > 0 && !batch.wants_output) return {};
    ExpertOutput all{.rows = batch.wants_output ? empty_results(batch) : Tensor()};
    for (const Piece& piece : cut(batch, piece_rows(batch), batch.wants_output)) {
      if (piece.is_idle()) {
        if (batch.wants_output) piece.results_of(all.rows).zero_();
        continue;
      }
      const ExpertOutput output = whole_->forward(piece.batch, weights);
      if (batch.wants_output) piece.results_of(all.rows).copy_(output.rows);
      if (share_ == 0) std::ranges::copy(output.saved, std::back_inserter(all.saved));
    }
    return all;
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved, const ExpertWeights& weights,
                           DeferredProducts* later) const override {
    if (fits(batch)) return whole_->backward(d_output, batch, saved, weights, later);
    if (share_ > 0) later = nullptr;  // deferred products would keep every piece's activations
    ExpertGradients all{empty_results(batch), batch.gates.new_empty(batch.gates.sizes())};
    const std::vector<Piece> pieces = cut(batch, piece_rows(batch), /*wants_output=*/false);
    const int64_t each =
        std::ssize(saved) / (std::ssize(pieces) - std::ranges::count_if(pieces, &Piece::is_idle));
    for (auto next = saved.begin(); const Piece& piece : pieces) {
      if (piece.is_idle()) {
        piece.results_of(all.rows).zero_();
        piece.rows_of(all.gates).zero_();
        continue;
      }
      const std::vector<Tensor> own =
          share_ > 0 ? whole_->forward(piece.batch, weights).saved : std::vector(next, next + each);
      next += each;
      const ExpertGradients found =
          whole_->backward(piece.rows_of(d_output), piece.batch, own, weights, later);
      piece.results_of(all.rows).copy_(found.rows);
      piece.rows_of(all.gates).copy_(found.gates);
    }
    return all;
  }

  // Splitting a batch by `share` also synchronises, to count each piece's assignments.
  HostWait host_wait(const ExpertWeights& weights, int64_t assignments) const override {
    return share_ > 0 && assignments > 2 * share_ ? HostWait::for_settings
                                                  : whole_->host_wait(weights, assignments);
  }

 private:
  [[nodiscard]] bool fits(const ExpertBatch& batch) const {
    if (share_ > 0) return batch.assignments <= 2 * share_;
    return block_ > 0 ? !batch.parts.empty() || batch.rows.size(0) <= block_
                      : batch.parts.size() <= 1;
  }

  [[nodiscard]] int64_t piece_rows(const ExpertBatch& batch) const {
    return block_ > 0 ? block_ : share_ / batch.experts.size(1);
  }

  static Tensor empty_results(const ExpertBatch& batch) {
    return batch.rows.new_empty({batch.result_rows(), batch.rows.size(1)});
  }

  std::shared_ptr<const ExpertsKernel> whole_;
  int64_t share_;
  int64_t block_;
};

}  // namespace

std::shared_ptr<const ExpertsKernel> experts_in_pieces(std::shared_ptr<const ExpertsKernel> whole,
                                                       int64_t share) {
  return std::make_shared<InPieces>(std::move(whole), Limits{.share = share});
}

std::shared_ptr<const ExpertsKernel> experts_part_by_part(
    std::shared_ptr<const ExpertsKernel> whole) {
  return std::make_shared<InPieces>(std::move(whole), Limits{});
}

std::shared_ptr<const ExpertsKernel> experts_in_blocks(std::shared_ptr<const ExpertsKernel> whole,
                                                       int64_t block) {
  return std::make_shared<InPieces>(std::move(whole), Limits{.block = block});
}

}  // namespace conclave
