#include "core/model/layers/repeated_tokens.h"

#include "core/kernels/device.h"

namespace conclave {
namespace {

constexpr double least_repeated_share = 0.125;

class DistinctHandle final : public DispatchHandle {
 public:
  DistinctHandle(std::unique_ptr<DispatchHandle> inner, const RepeatedTokens& tokens,
                 const RowsKernel& kernel)
      : inner_(std::move(inner)), tokens_(tokens), kernel_(kernel) {}

  PendingBatch dispatch(const Tensor& x) override {
    return inner_->dispatch(kernel_.gather_sum(x, tokens_.distinct));
  }

  PendingTensor combine(const Tensor& results) override {
    return [this, pending = inner_->combine(results)] {
      return kernel_.gather_sum(pending(), tokens_.places);
    };
  }

  PendingTensor dispatch_gradient(const Tensor& d_y) override {
    const Tensor sums = allocate(d_y, {tokens_.distinct.size(0), d_y.size(1)}, at::kFloat).zero_();
    kernel_.scatter_add(d_y, tokens_.places.flatten(), sums);
    return inner_->dispatch_gradient(sums.to(d_y.scalar_type()));
  }

  PendingGradients combine_gradients(const ExpertGradients& gradients) override {
    return [this, pending = inner_->combine_gradients(gradients)] {
      const auto [rows, gates] = pending();
      return ExpertGradients{kernel_.gather_sum(rows, tokens_.first_places),
                             kernel_.gather_sum(gates, tokens_.first_places)};
    };
  }

 private:
  std::unique_ptr<DispatchHandle> inner_;
  const RepeatedTokens& tokens_;
  const RowsKernel& kernel_;
};

}  // namespace

std::shared_ptr<const RepeatedTokens> RepeatedTokens::find(const Documents& documents,
                                                           const Device& device) {
  const std::vector<int32_t>& inputs = documents.inputs;
  std::vector<int32_t> distinct;
  std::vector<int32_t> places(inputs.size());
  std::vector<int32_t> first_places(inputs.size(), -1);
  int64_t previous = 0;
  for (int64_t first = 0; const int64_t length : documents.lengths) {
    int64_t at = first;
    for (; at < first + length && previous < first && inputs[at] == inputs[previous]; ++at)
      places[at] = places[previous++];
    for (; at < first + length; ++at) {
      places[at] = first_places[at] = static_cast<int32_t>(distinct.size());
      distinct.push_back(static_cast<int32_t>(at));
    }
    previous = std::exchange(first, at);
  }
  const auto repeated = static_cast<double>(inputs.size() - distinct.size());
  if (repeated <= least_repeated_share * static_cast<double>(inputs.size())) return nullptr;
  return std::make_shared<RepeatedTokens>(
      RepeatedTokens{device.copy_of(distinct).unsqueeze(1), device.copy_of(places).unsqueeze(1),
                     device.copy_of(first_places).unsqueeze(1)});
}

std::unique_ptr<DispatchHandle> RepeatedTokens::plan(const Dispatcher& dispatcher,
                                                     const Choices& choices,
                                                     const RowsKernel& kernel) const {
  const Tensor experts = choices.experts.index_select(0, distinct.flatten());
  const Tensor counts = choices.counts.new_zeros(choices.counts.sizes());
  counts.index_add_(0, experts.flatten(), counts.new_ones({experts.numel()}));
  return std::make_unique<DistinctHandle>(
      dispatcher.plan({experts, kernel.gather_sum(choices.gates, distinct), counts}), *this,
      kernel);
}

}  // namespace conclave
