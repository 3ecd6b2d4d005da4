#include "core/model/layers/held_experts.h"

#include <ATen/ops/cat.h>

namespace conclave {
namespace {

// Either may be undefined. Within a part, the own experts come before the copies.
Tensor merged(const Arrivals& arrivals, const Tensor& own, const Tensor& of_copies) {
  if (!own.defined() || !of_copies.defined()) return own.defined() ? own : of_copies;
  if (arrivals.own.parts.empty()) return own.add_(of_copies);
  std::vector<Tensor> runs;
  std::array<int64_t, 2> done{};
  for (size_t part = 0; part < arrivals.own.parts.size(); ++part) {
    const auto take = [&](const Tensor& rows, const ExpertBatch& batch, int64_t& first) {
      runs.push_back(rows.narrow(0, first, batch.parts[part].assignments));
      first += runs.back().size(0);
    };
    take(own, arrivals.own, done[0]);
    take(of_copies, arrivals.for_copies, done[1]);
  }
  return at::cat(runs);
}

}  // namespace

HeldExperts::HeldExperts(const MlpSpec& spec, const std::string& prefix,
                         const LayerContext& context)
    : kernels_(context.kernels), own_(spec, prefix, context) {
  if (!context.expert_copies) return;
  copies_.emplace(spec, prefix,
                  LayerContext{*context.expert_copies, context.kernels, context.dispatchers});
}

Tensor HeldExperts::forward(Arrivals arrivals, bool wants_output, Saved& saved) const {
  if (arrivals.own.rows.size(0) == 0) return arrivals.own.rows;
  const auto run = [&](ExpertBatch& batch, const MlpWeights& weights, std::vector<Tensor>& kept) {
    batch.wants_output = wants_output;
    ExpertOutput output = kernels_.experts->forward(batch, weights.as_experts());
    kept = std::move(output.saved);
    return output.rows;
  };
  const bool uses_copies = copies_ && arrivals.for_copies.assignments > 0;
  const Tensor own = arrivals.own.assignments > 0 ? run(arrivals.own, own_, saved[0]) : Tensor();
  return merged(arrivals, own,
                uses_copies ? run(arrivals.for_copies, *copies_, saved[1]) : Tensor());
}

ExpertGradients HeldExperts::backward(const Tensor& d_output, const Arrivals& arrivals,
                                      const Saved& saved, DeferredProducts* later) const {
  const auto& [own, for_copies] = arrivals;
  if (own.rows.size(0) == 0) return {own.rows, own.gates};
  ExpertGradients all;
  if (own.assignments > 0)
    all = kernels_.experts->backward(d_output, own, saved[0], own_.as_experts(), later);
  if (!copies_ || for_copies.assignments == 0) return all;
  const ExpertGradients more =
      kernels_.experts->backward(d_output, for_copies, saved[1], copies_->as_experts(), later);
  return {merged(arrivals, all.rows, more.rows),
          all.gates.defined() ? all.gates.add_(more.gates) : more.gates};
}

}  // namespace conclave
