#pragma once

#include "core/kernels/ops/rows.h"
#include "core/model/layers/dispatcher.h"
#include "parallel/comm/communicator.h"

namespace conclave {

// One all-to-all of a dispatch. There is one hop, or one between hosts and then one within each.
struct Hop {
  std::shared_ptr<Communicator> group;
  std::shared_ptr<const RowsKernel> rows;
  ExpertTable table;  // a destination is rank · blocks + block
  int64_t blocks = 1;
  int64_t own_experts = 0;  // numbers from here on are those of spare slots
  // Defined in reproducible mode, where each block of a sender's rows is a part of its own, and
  // each expert's result is returned by itself: the order by destination, and then by number.
  Tensor result_order{};

  [[nodiscard]] int64_t destinations() const { return group->size() * blocks; }
};

// One micro-batch's exchanges over one hop. Fill in its sizes before the first.
class HopExchange {
 public:
  // It plans on the device, and writes its own counts to `counts`, [destinations, 2].
  HopExchange(Hop hop, const Tensor& experts, const Tensor& gates, const Tensor& counts);

  // `counts` is a number of rows and one of assignments. What is received must be added in order of
  // sender and block, with the number of its assignments that are for copies.
  void add_sent(int64_t to, const int32_t* counts);
  void add_received(int64_t from, const int32_t* counts, int64_t for_copies);

  // As in DispatchHandle.
  PendingBatch dispatch(const Tensor& x);
  PendingTensor combine(const Tensor& results);
  PendingTensor dispatch_gradient(const Tensor& d_y);
  PendingGradients combine_gradients(const ExpertGradients& gradients);

 private:
  // What this rank sends to each rank, and receives from each, in the dispatch.
  struct Splits {
    explicit Splits(int ranks) : sent(ranks), received(ranks) {}

    std::vector<int64_t> sent;
    std::vector<int64_t> received;
  };

  [[nodiscard]] bool keeps_apart() const { return hop_.result_order.defined(); }
  [[nodiscard]] const Splits& result_splits() const { return keeps_apart() ? assignments_ : rows_; }
  [[nodiscard]] Tensor sum_results(const Tensor& returned) const;
  [[nodiscard]] AllToAll outwards(const Tensor& sent) const;
  static AllToAll back(const Tensor& sent, const Splits& splits);
  // The result waits for the tensors, and returns them in order.
  [[nodiscard]] std::function<std::vector<Tensor>()> start(const std::vector<AllToAll>& all) const;

  Hop hop_;
  SendPlan plan_;
  Tensor result_slots_;  // [N, k]: the row in which each choice's result comes back, if kept apart
  Splits rows_{hop_.group->size()};
  Splits assignments_{hop_.group->size()};
  Arrivals expected_{};  // it has no tensors
};

}  // namespace conclave
