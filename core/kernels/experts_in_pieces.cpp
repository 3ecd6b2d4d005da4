#include "core/kernels/experts_in_pieces.h"

namespace conclave {
namespace {

class InPieces final : public ExpertsKernel {
 public:
  InPieces(std::shared_ptr<const ExpertsKernel> whole, int64_t share)
      : whole_(std::move(whole)), share_(share) {}

  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    if (fits(batch)) return whole_->forward(batch, weights);
    const Tensor rows = batch.rows.new_empty(batch.rows.sizes());
    for_each_piece(batch, [&](const ExpertBatch& piece, const auto& part_of) {
      part_of(rows).copy_(whole_->forward(piece, weights).rows);
    });
    return {.rows = rows};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved,
                           const ExpertWeights& weights) const override {
    if (fits(batch)) return whole_->backward(d_output, batch, saved, weights);
    ExpertGradients all{batch.rows.new_empty(batch.rows.sizes()),
                        batch.gates.new_empty(batch.gates.sizes())};
    for_each_piece(batch, [&](const ExpertBatch& piece, const auto& part_of) {
      const std::vector<Tensor> again = whole_->forward(piece, weights).saved;
      const ExpertGradients part = whole_->backward(part_of(d_output), piece, again, weights);
      part_of(all.rows).copy_(part.rows);
      part_of(all.gates).copy_(part.gates);
    });
    return all;
  }

  bool waits_for_device(const ExpertWeights& /*weights*/) const override { return true; }

 private:
  [[nodiscard]] bool fits(const ExpertBatch& batch) const {
    return batch.assignments <= 2 * share_;
  }

  // Every row that reaches a rank has an expert there, so no piece is empty.
  template <class Task>
  void for_each_piece(const ExpertBatch& batch, Task task) const {
    const int64_t rows = share_ / batch.experts.size(1);
    for (int64_t begin = 0; begin < batch.rows.size(0); begin += rows) {
      const auto part_of = [&](const Tensor& all) { return all.slice(0, begin, begin + rows); };
      const Tensor experts = part_of(batch.experts);
      task({part_of(batch.rows), experts, part_of(batch.gates),
            experts.ge(0).sum().item<int64_t>()},  // waits for the device
           part_of);
    }
  }

  std::shared_ptr<const ExpertsKernel> whole_;
  int64_t share_;
};

}  // namespace

std::shared_ptr<const ExpertsKernel> experts_in_pieces(std::shared_ptr<const ExpertsKernel> whole,
                                                       int64_t share) {
  return std::make_shared<InPieces>(std::move(whole), share);
}

}  // namespace conclave
