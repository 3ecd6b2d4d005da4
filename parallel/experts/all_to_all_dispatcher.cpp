// P is the number of ranks in a group. A layer and micro-batch take one all-gather of counts, which
// the host waits for, and then four all-to-alls for each hop.

#include "parallel/experts/all_to_all_dispatcher.h"

#include <ATen/ops/tensor.h>

#include <numeric>

namespace conclave {
namespace {

// One all-to-all of a dispatch. There is one hop, or one between hosts and then one within each.
struct Hop {
  std::shared_ptr<Communicator> group;
  std::shared_ptr<const RowsKernel> rows;
  ExpertTable table;
  // Defined in reproducible mode, where each sender's rows are computed as a part of their own, and
  // each expert's result is returned by itself: the experts' order by rank, then by number.
  Tensor result_order;
};

// What this rank sends to each rank of a hop, and receives from each, in the dispatch.
struct Splits {
  explicit Splits(int ranks) : sent(ranks), received(ranks) {}

  std::vector<int64_t> sent;
  std::vector<int64_t> received;
};

int64_t total(const std::vector<int64_t>& counts) {
  return std::reduce(counts.begin(), counts.end());
}

// One micro-batch's exchanges over one hop. Fill in its sizes before the first.
class HopExchange {
 public:
  // It plans on the device, and writes its own counts to `counts`, [P, 2].
  HopExchange(Hop hop, const Tensor& experts, const Tensor& gates, const Tensor& counts)
      : hop_(std::move(hop)), plan_(hop_.rows->plan_send(experts, gates, hop_.table, counts)) {
    if (keeps_apart()) result_slots_ = hop_.rows->sort_choices(experts, hop_.result_order);
  }

  // `counts` is a number of rows and one of assignments.
  void add_sent(int to, const int32_t* counts) {
    rows_.sent[to] += counts[0];
    assignments_.sent[to] += counts[1];
  }

  void add_received(int from, const int32_t* counts) {
    rows_.received[from] += counts[0];
    assignments_.received[from] += counts[1];
  }

  // Rows, experts and gates go in one all-to-all.
  PendingBatch dispatch(const Tensor& x) {
    const int64_t rows = total(rows_.sent);
    plan_.tokens = plan_.tokens.narrow(0, 0, rows);
    const auto pending = start({outwards(hop_.rows->gather_sum(x, plan_.tokens)),
                                outwards(std::exchange(plan_.experts, {}).narrow(0, 0, rows)),
                                outwards(std::exchange(plan_.gates, {}).narrow(0, 0, rows))});
    std::vector<BatchPart> parts;
    for (size_t from = 0; keeps_apart() && from < rows_.received.size(); ++from) {
      if (rows_.received[from] > 0)
        parts.push_back({rows_.received[from], assignments_.received[from]});
    }
    return [pending, parts, assignments = total(assignments_.received)] {
      const std::vector<Tensor> received = pending();
      return ExpertBatch{received[0], received[1], received[2], assignments, parts};
    };
  }

  PendingTensor combine(const Tensor& results) {
    return [this, pending = start({back(results, result_splits())})] {
      return sum_results(pending()[0]);
    };
  }

  PendingTensor dispatch_gradient(const Tensor& d_y) {
    return [pending = start({outwards(hop_.rows->gather_sum(d_y, plan_.tokens))})] {
      return pending()[0];
    };
  }

  PendingGradients combine_gradients(const ExpertGradients& gradients) {
    return [this, pending = start(
                      {back(gradients.rows, result_splits()), back(gradients.gates, rows_)})] {
      const std::vector<Tensor> returned = pending();
      return ExpertGradients{sum_results(returned[0]),
                             hop_.rows->gather_sum(returned[1], plan_.slots)};
    };
  }

 private:
  [[nodiscard]] bool keeps_apart() const { return hop_.result_order.defined(); }
  [[nodiscard]] const Splits& result_splits() const { return keeps_apart() ? assignments_ : rows_; }

  [[nodiscard]] Tensor sum_results(const Tensor& returned) const {
    return hop_.rows->gather_sum(returned, keeps_apart() ? result_slots_ : plan_.slots);
  }

  [[nodiscard]] AllToAll outwards(const Tensor& sent) const {
    return {sent, rows_.sent, sent.new_empty({total(rows_.received), sent.size(1)}),
            rows_.received};
  }

  static AllToAll back(const Tensor& sent, const Splits& splits) {
    return {sent, splits.received, sent.new_empty({total(splits.sent), sent.size(1)}), splits.sent};
  }

  // The result waits for the tensors, and returns them in order.
  [[nodiscard]] std::function<std::vector<Tensor>()> start(const std::vector<AllToAll>& all) const {
    std::vector<Tensor> received(all.size());
    std::ranges::transform(all, received.begin(), &AllToAll::received);
    return [received, work = std::shared_ptr(hop_.group->all_to_all(all))] {
      work->wait();
      return received;
    };
  }

  Hop hop_;
  SendPlan plan_;
  Tensor result_slots_;  // [N, k]: the row in which each choice's result comes back, if kept apart
  Splits rows_{hop_.group->size()};
  Splits assignments_{hop_.group->size()};
};

// Reads counts[sender][table][destination], a pair of int32, from all ranks' tables on the host.
const int32_t* counts_of(const Tensor& counts, int64_t sender, int64_t table, int64_t destination) {
  return pointer<int32_t>(counts) +
         ((sender * counts.size(1) + table) * counts.size(2) + destination) * 2;
}

void take_sizes(const Tensor& counts, int own_rank, HopExchange& exchange) {
  for (int other = 0; other < counts.size(0); ++other) {
    exchange.add_sent(other, counts_of(counts, own_rank, 0, other));
    exchange.add_received(other, counts_of(counts, other, 0, own_rank));
  }
}

// The counts set off when the handle is made, and the host waits for them only in `dispatch`. By
// then the schedule has queued other work for the device.
class DirectHandle final : public DispatchHandle {
 public:
  DirectHandle(const Hop& hop, const Tensor& experts, const Tensor& gates)
      : rank_(hop.group->rank()),
        counts_(experts.new_empty({hop.group->size(), 1, hop.group->size(), 2})),
        exchange_(hop, experts, gates, counts_[rank_][0]),
        all_counts_(hop.group->all_gather_to_host(counts_)) {}

  PendingBatch dispatch(const Tensor& x) override {
    take_sizes(std::exchange(all_counts_, {})(), rank_, exchange_);
    return exchange_.dispatch(x);
  }

  PendingTensor combine(const Tensor& results) override { return exchange_.combine(results); }
  PendingTensor dispatch_gradient(const Tensor& d_y) override {
    return exchange_.dispatch_gradient(d_y);
  }
  PendingGradients combine_gradients(const ExpertGradients& gradients) override {
    return exchange_.combine_gradients(gradients);
  }

 private:
  int rank_;
  Tensor counts_;
  HopExchange exchange_;
  PendingTensor all_counts_;
};

// How tokens are relayed in an expert group that spans hosts.
struct Relaying {
  Hop between;
  Hop within;
  ExpertTable owners;           // the rank that holds each expert
  std::vector<int> host_ranks;  // the group's ranks on this host, in the order of `within`
  std::vector<int64_t> relays;  // by sender: the one of those that takes its tokens first
};

// Two hops: between hosts, then within one. Only the first, which is the slow one, overlaps with
// the caller's work. Each sender also counts its tokens by final owner, which gives every rank the
// second hop's sizes with no second wait.
class RelayedHandle final : public DispatchHandle {
 public:
  RelayedHandle(std::shared_ptr<const Relaying> relaying, const Tensor& experts,
                const Tensor& gates)
      : relaying_(std::move(relaying)),
        group_(*relaying_->between.group),
        counts_(experts.new_empty({group_.size(), 2, group_.size(), 2})),
        between_(relaying_->between, experts, gates, counts_[group_.rank()][0]) {
    std::ignore = relaying_->between.rows->plan_send(experts, {}, relaying_->owners,
                                                     counts_[group_.rank()][1]);
    all_counts_ = group_.all_gather_to_host(counts_);
  }

  PendingBatch dispatch(const Tensor& x) override {
    const Tensor counts = std::exchange(all_counts_, {})();
    take_sizes(counts, group_.rank(), between_);
    return [this, counts, pending = between_.dispatch(x)] {
      const ExpertBatch relayed = pending();
      plan_within(relayed, counts);
      return within_->dispatch(relayed.rows)();
    };
  }

  PendingTensor combine(const Tensor& results) override {
    return between_.combine(within_->combine(results)());
  }

  PendingTensor dispatch_gradient(const Tensor& d_y) override {
    return [this, pending = between_.dispatch_gradient(d_y)] {
      return within_->dispatch_gradient(pending())();
    };
  }

  PendingGradients combine_gradients(const ExpertGradients& gradients) override {
    return between_.combine_gradients(within_->combine_gradients(gradients)());
  }

 private:
  void plan_within(const ExpertBatch& relayed, const Tensor& counts) {
    const std::vector<int>& here = relaying_->host_ranks;
    within_.emplace(relaying_->within, relayed.experts, relayed.gates,
                    relayed.experts.new_empty({std::ssize(here), 2}));
    for (int sender = 0; sender < group_.size(); ++sender) {
      const int64_t relay = relaying_->relays[sender];
      for (int local = 0; local < std::ssize(here); ++local) {
        if (relay == group_.rank())
          within_->add_sent(local, counts_of(counts, sender, 1, here[local]));
        if (relay == here[local])
          within_->add_received(local, counts_of(counts, sender, 1, group_.rank()));
      }
    }
  }

  std::shared_ptr<const Relaying> relaying_;
  Communicator& group_;
  Tensor counts_;
  HopExchange between_;
  std::optional<HopExchange> within_;
  PendingTensor all_counts_;
};

template <class Handle, class Hops>
class AllToAllDispatcher final : public Dispatcher {
 public:
  explicit AllToAllDispatcher(Hops hops) : hops_(std::move(hops)) {}

  std::unique_ptr<DispatchHandle> plan(const Tensor& experts, const Tensor& gates,
                                       bool /*has_drops*/) const override {
    return std::make_unique<Handle>(hops_, experts, gates);
  }

 private:
  Hops hops_;
};

}  // namespace

SharedDispatcher make_dispatcher(const Mesh& mesh, const Placement& placement,
                                 const std::shared_ptr<const RowsKernel>& rows, at::Device device,
                                 bool reproducible) {
  const int ep_size = mesh.expert_group->size();
  if (ep_size == 1) return std::make_shared<LocalDispatcher>();
  const int ep_rank = mesh.expert_group->rank();
  const std::vector<int64_t>& owners = placement.owners();
  const auto table = [&](const std::function<int64_t(int64_t expert)>& entry) {
    std::vector<int32_t> entries(owners.size());
    for (int64_t e = 0; e < std::ssize(owners); ++e) entries[e] = static_cast<int32_t>(entry(e));
    return at::tensor(entries, at::kInt).to(device);
  };
  const std::vector<int64_t> numbers = placement.local_numbers();
  const ExpertTable direct{table([&](int64_t e) { return owners[e]; }),
                           table([&](int64_t e) { return numbers[e]; })};
  if (!mesh.local_group || reproducible) {
    std::vector<int64_t> firsts(ep_size);  // of each rank's experts, in the order by rank
    for (const int64_t owner : owners) ++firsts[owner];
    std::exclusive_scan(firsts.begin(), firsts.end(), firsts.begin(), int64_t{0});
    const auto position = [&](int64_t e) { return firsts[owners[e]] + numbers[e]; };
    return std::make_shared<AllToAllDispatcher<DirectHandle, Hop>>(
        Hop{mesh.expert_group, rows, direct, reproducible ? table(position) : Tensor()});
  }

  const Relays own = plan_relays(mesh.group_hosts, ep_rank);
  const auto on_this_host = [&](int64_t e) {
    return own.within_host[owners[e]] < mesh.local_group->size() ? own.within_host[owners[e]] : -1;
  };
  Relaying relaying{.between = {mesh.expert_group,
                                rows,
                                {table([&](int64_t e) { return own.between_hosts[owners[e]]; }),
                                 table(std::identity())}},
                    .within = {mesh.local_group, rows, {table(on_this_host), direct.numbers}},
                    .owners = direct};
  for (int other = 0; other < ep_size; ++other) {
    if (mesh.group_hosts[other] == mesh.group_hosts[ep_rank]) relaying.host_ranks.push_back(other);
    relaying.relays.push_back(plan_relays(mesh.group_hosts, other).between_hosts[ep_rank]);
  }
  return std::make_shared<AllToAllDispatcher<RelayedHandle, std::shared_ptr<const Relaying>>>(
      std::make_shared<const Relaying>(std::move(relaying)));
}

}  // namespace conclave
