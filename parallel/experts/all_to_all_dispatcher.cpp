// P is the number of ranks in a group.

#include "parallel/experts/all_to_all_dispatcher.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <numeric>

namespace conclave {
namespace {

// A table has an entry for a dropped choice, -1, and then one for each expert.
Tensor look_up(const Tensor& table, const Tensor& experts) {
  return table.index_select(0, experts.flatten().add(1)).view(experts.sizes());
}

// One all-to-all of a dispatch. There is one hop, or one between hosts and then one within each.
struct Hop {
  std::shared_ptr<Communicator> group;
  std::shared_ptr<const RowsKernel> rows;
  Tensor targets;  // int64 table: the rank that an expert's tokens go to, or P for none
  Tensor numbers;  // int32 table: each expert's number on the receiving rank
  // For reproducible mode: each sender's rows are computed as a part of their own, and each
  // expert's result is returned by itself.
  bool keeps_apart = false;
};

class HopHandle final : public DispatchHandle {
 public:
  // This only starts the exchange of the counts. It may queue behind other micro-batches' tokens,
  // so the wait for it is put off until the first dispatch.
  HopHandle(Hop hop, const Tensor& experts)
      : hop_(std::move(hop)),
        plan_(hop_.rows->plan_send(experts, hop_.targets, hop_.group->size())) {
    const std::vector<int64_t> one_each(hop_.group->size(), 1);
    finish_plan_ = [=, this, incoming = exchange(plan_.counts, one_each, one_each)] {
      read_counts(plan_.counts, incoming());
      send_experts(experts);
    };
  }

  PendingTensor dispatch(const Tensor& by_token) override {
    if (finish_plan_) std::exchange(finish_plan_, {})();
    return exchange(hop_.rows->gather_sum(by_token, plan_.tokens), sent_rows_, received_rows_);
  }

  PendingTensor combine(const Tensor& by_row) override {
    return [this, returned = exchange(by_row, received_rows_, sent_rows_)] {
      return hop_.rows->gather_sum(returned(), plan_.slots);
    };
  }

  PendingTensor combine_results(const Tensor& results) override {
    if (!hop_.keeps_apart) return combine(results);
    return [this, returned = exchange(results, received_assignments_, sent_assignments_)] {
      return hop_.rows->gather_sum(returned(), result_slots_);
    };
  }

  const ReceivedTokens& received() override {
    if (experts_) received_.experts = look_up(hop_.numbers, std::exchange(experts_, {})());
    return received_;
  }

 private:
  // Each tensor is [P, 2]: the number of rows and of assignments, for each rank.
  void read_counts(const Tensor& outgoing, const Tensor& incoming) {
    const Tensor on_host = at::stack({outgoing, incoming}).cpu();  // the one host synchronisation
    const auto counts = on_host.accessor<int64_t, 3>();
    for (int64_t ep_rank = 0; ep_rank < outgoing.size(0); ++ep_rank) {
      sent_rows_.push_back(counts[0][ep_rank][0]);
      received_rows_.push_back(counts[1][ep_rank][0]);
      sent_assignments_.push_back(counts[0][ep_rank][1]);
      received_assignments_.push_back(counts[1][ep_rank][1]);
      received_.assignments += received_assignments_.back();
      if (!hop_.keeps_apart || received_rows_.back() == 0) continue;
      received_.parts.push_back({received_rows_.back(), received_assignments_.back()});
    }
  }

  void send_experts(const Tensor& experts) {
    Tensor& tokens = plan_.tokens;
    tokens = tokens.narrow(0, 0, std::reduce(sent_rows_.begin(), sent_rows_.end()));
    experts_ = exchange(experts.index_select(0, tokens.flatten()), sent_rows_, received_rows_);
    if (hop_.keeps_apart) result_slots_ = place_results(experts);
  }

  // Results come back in order of rank, then of expert, then of token.
  [[nodiscard]] Tensor place_results(const Tensor& experts) const {
    const Tensor keys = experts.add(look_up(hop_.targets, experts), hop_.targets.numel());
    const Tensor order = keys.flatten().argsort(/*stable=*/true, 0);
    const Tensor places = at::arange(order.numel(), experts.options());
    return places.scatter(0, order, places).view_as(experts).masked_fill_(experts.lt(0), -1);
  }

  [[nodiscard]] PendingTensor exchange(const Tensor& rows, const std::vector<int64_t>& to,
                                       const std::vector<int64_t>& from) const {
    const Tensor arrived = rows.new_empty({std::reduce(from.begin(), from.end()), rows.size(1)});
    return [arrived, work = std::shared_ptr(hop_.group->all_to_all(rows, to, arrived, from))] {
      work->wait();
      return Tensor(arrived);
    };
  }

  Hop hop_;
  SendPlan plan_;
  std::function<void()> finish_plan_;
  std::vector<int64_t> sent_rows_;  // by rank
  std::vector<int64_t> received_rows_;
  std::vector<int64_t> sent_assignments_;
  std::vector<int64_t> received_assignments_;
  Tensor result_slots_;  // [N, k]: the row in which each choice's result comes back, if kept apart
  PendingTensor experts_;
  ReceivedTokens received_{};
};

// Two hops: between hosts, then within one. Only the first, which is the slow one, overlaps with
// the caller's work.
class RelayedHandle final : public DispatchHandle {
 public:
  RelayedHandle(Hop between, Hop within, const Tensor& experts)
      : between_(std::move(between), experts), second_hop_(std::move(within)) {}

  PendingTensor dispatch(const Tensor& by_token) override {
    return [this, relayed = between_.dispatch(by_token)] { return within().dispatch(relayed())(); };
  }

  PendingTensor combine(const Tensor& by_row) override {
    return between_.combine(within().combine(by_row)());
  }

  const ReceivedTokens& received() override { return within().received(); }

 private:
  HopHandle& within() {
    if (!within_) within_.emplace(second_hop_, between_.received().experts);
    return *within_;
  }

  HopHandle between_;
  Hop second_hop_;
  std::optional<HopHandle> within_;
};

class AllToAllDispatcher final : public Dispatcher {
 public:
  explicit AllToAllDispatcher(std::vector<Hop> hops) : hops_(std::move(hops)) {}

  std::unique_ptr<DispatchHandle> plan(const Tensor& experts, bool /*has_drops*/) const override {
    if (hops_.size() == 1) return std::make_unique<HopHandle>(hops_[0], experts);
    return std::make_unique<RelayedHandle>(hops_[0], hops_[1], experts);
  }

 private:
  std::vector<Hop> hops_;
};

}  // namespace

SharedDispatcher make_dispatcher(const Mesh& mesh, const Placement& placement,
                                 const std::shared_ptr<const RowsKernel>& rows, at::Device device,
                                 bool reproducible) {
  if (mesh.expert_group->size() == 1) return std::make_shared<LocalDispatcher>();
  const int ep_rank = mesh.expert_group->rank();
  const std::vector<int64_t>& owners = placement.owners();
  const auto table = [&](int64_t if_dropped, const std::function<int64_t(int64_t)>& entry) {
    std::vector<int64_t> entries{if_dropped};
    for (int64_t expert = 0; expert < std::ssize(owners); ++expert)
      entries.push_back(entry(expert));
    return at::tensor(entries, at::kLong).to(device);
  };
  const std::vector<int64_t> numbers = placement.local_numbers();
  const Tensor local_numbers =
      table(-1, [&](int64_t e) { return owners[e] == ep_rank ? numbers[e] : -1; }).to(at::kInt);
  const int ep_size = mesh.expert_group->size();
  if (!mesh.local_group || reproducible) {
    const Tensor targets = table(ep_size, [&](int64_t e) { return owners[e]; });
    return std::make_shared<AllToAllDispatcher>(
        std::vector{Hop{mesh.expert_group, rows, targets, local_numbers, reproducible}});
  }
  const Relays relays = plan_relays(mesh.group_hosts, ep_rank);
  const Tensor between = table(ep_size, [&](int64_t e) { return relays.between_hosts[owners[e]]; });
  const Tensor within =
      table(mesh.local_group->size(), [&](int64_t e) { return relays.within_host[owners[e]]; });
  return std::make_shared<AllToAllDispatcher>(
      std::vector{Hop{mesh.expert_group, rows, between, table(-1, std::identity()).to(at::kInt)},
                  Hop{mesh.local_group, rows, within, local_numbers}});
}

}  // namespace conclave
