#include "core/kernels/gpu/decoding.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gpu/sort.h"

namespace conclave::gpu {
namespace {

class Rows final : public RowsKernel {
 public:
  explicit Rows(SharedRunner runner) : runner_(std::move(runner)) {}

  Tensor gather_sum(const Tensor& rows, const Tensor& slots) const override {
    Tensor result = rows.new_empty({slots.size(0), rows.size(1)});
    runner_->run(warp::GatherSum{rows.size(1), slots.size(1), pointer<int32_t>(slots), array(rows),
                                 array(result)},
                 slots.size(0));
    return result;
  }

  Tensor gather_decoded(const Weight& matrix, const Tensor& indices,
                        at::ScalarType type) const override {
    Tensor result = allocate(indices, {indices.size(0), matrix.columns()}, type);
    decode_rows(*runner_, matrix, indices, result);
    return result;
  }

  void scatter_add(const Tensor& rows, const Tensor& indices, const Tensor& target) const override {
    const auto [sorted, order] = indices.sort(std::optional<bool>(true), 0);
    runner_->run(warp::ScatterAdd{rows.size(0), rows.size(1), pointer<int32_t>(sorted),
                                  pointer<int64_t>(order), array(rows), gradient_of(target)},
                 rows.size(0) * ceil_div(rows.size(1), warp::column_span));
  }

  SendPlan plan_send(const Tensor& experts, const Tensor& gates, const ExpertTable& table,
                     const Tensor& counts) const override {
    const int64_t tokens = experts.size(0);
    const int64_t destinations = counts.size(0);
    const int64_t chunk_size = round_up(ceil_div(tokens + 1, warp::SendArgs::most_chunks), 32);
    const int64_t chunks = std::max<int64_t>(1, ceil_div(tokens, chunk_size));
    const Tensor chunk_counts = experts.new_empty({destinations, chunks, 2});
    const warp::SendArgs args{tokens,
                              experts.size(1),
                              destinations,
                              chunk_size,
                              chunks,
                              pointer<int32_t>(experts),
                              pointer<int32_t>(table.destinations),
                              pointer<int32_t>(chunk_counts)};
    runner_->run(warp::SendCount{args}, chunks);
    SendPlan plan = gates.defined() ? SendPlan::allocate(experts, destinations) : SendPlan{};
    runner_->run(warp::SendPlace{args, pointer<float>(gates), pointer<int32_t>(table.numbers),
                                 pointer<int32_t>(counts), pointer<int32_t>(plan.slots),
                                 pointer<int32_t>(plan.tokens), pointer<int32_t>(plan.experts),
                                 pointer<float>(plan.gates)},
                 gates.defined() ? chunks : 1);
    return plan;
  }

  Tensor sort_choices(const Tensor& experts, const Tensor& order) const override {
    return ExpertSort(*runner_, experts, order.numel(), order).slots();
  }

 private:
  void divide(const warp::DivideLoads& loads, const warp::ChooseHoldings& choices) const override {
    runner_->run(loads, 1);
    runner_->run(choices, ceil_div(choices.size, warp::ChooseHoldings::span));
  }

  [[nodiscard]] bool divides_on_device() const override { return true; }

  SharedRunner runner_;
};

}  // namespace

std::shared_ptr<const RowsKernel> make_rows(SharedRunner runner) {
  return std::make_shared<Rows>(std::move(runner));
}

}  // namespace conclave::gpu
