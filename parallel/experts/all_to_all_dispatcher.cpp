// A layer and micro-batch take one all-gather of counts, which the host waits for, and then four
// all-to-alls for each hop. Tables are indexed by a choice's "key". That is its holding, or in
// reproducible mode block · E + expert.

#include "parallel/experts/all_to_all_dispatcher.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "parallel/experts/hop_exchange.h"
#include "parallel/topology/layout.h"

namespace conclave {
namespace {

// How tokens are relayed in an expert group that spans hosts.
struct Relaying {
  Hop between;
  std::vector<int> host_ranks;  // the group's ranks on this host, in the order of the last hop
  std::vector<int64_t> relays;  // by sender: the one of those that takes its tokens first
};

struct Routes {
  std::shared_ptr<Communicator> group;
  Hop last;
  std::optional<Relaying> relaying{};
  ExpertTable servers{};    // the destination in `group` that computes each key
  ExpertTable to_copies{};  // the same for the keys of copies alone; undefined if there are none
  HoldingTable holdings{};  // defined if choices are divided by their counts
  int64_t experts = 0;
  int64_t token_block = 0;
  std::shared_ptr<LayerLoad> load{};

  [[nodiscard]] bool has_copies() const { return to_copies.destinations.defined(); }

  [[nodiscard]] Tensor keys_of(const Choices& choices) const {
    const Tensor& chosen = choices.experts;
    const int64_t tokens = chosen.size(0);
    if (holdings.firsts.defined() && tokens > 0)
      return last.rows->divide_choices(chosen, choices.counts, holdings);
    if (last.blocks == 1 || tokens <= token_block) return chosen;
    const Tensor blocks =
        at::arange(tokens, chosen.options()).floor_divide_(token_block).clamp_max_(last.blocks - 1);
    return chosen.add(blocks.unsqueeze(1), experts).masked_fill_(chosen.lt(0), -1);
  }
};

// What every rank tells the others of a micro-batch: a table of [destinations, 2] counts for each
// of these, and then perhaps its number of choices of each expert.
class Counts {
 public:
  enum Table : std::uint8_t { by_server, for_copies, first_hop };

  Counts(const Routes& routes, const Tensor& like)
      : destinations_(routes.group->size() * routes.last.blocks),
        tables_(routes.relaying       ? 3
                : routes.has_copies() ? 2
                                      : 1),
        all_(like.new_empty(
            {routes.group->size(),
             experts_at() + (routes.load ? std::ssize(routes.load->by_expert) : 0)})),
        own_(all_[routes.group->rank()]) {}

  [[nodiscard]] Tensor own(Table table) const {
    return own_.narrow(0, table * destinations_ * 2, destinations_ * 2).view({-1, 2});
  }

  // Counts what is still missing, and starts the all-gather.
  void send(const Routes& routes, const Tensor& keys, const Tensor& by_expert) {
    const RowsKernel& rows = *routes.last.rows;
    if (routes.relaying) std::ignore = rows.plan_send(keys, {}, routes.servers, own(by_server));
    if (routes.has_copies())
      std::ignore = rows.plan_send(keys, {}, routes.to_copies, own(for_copies));
    if (const Tensor rest = own_.slice(0, experts_at()); rest.numel() > 0)
      by_expert.defined() ? rest.copy_(by_expert) : rest.zero_();
    pending_ = routes.group->all_gather_to_host(all_);
  }

  void wait(LayerLoad* load) {
    on_host_ = std::exchange(pending_, {})();
    for (int64_t sender = 0; load && sender < on_host_.size(0); ++sender) {
      const int64_t blocks = destinations_ / on_host_.size(0);
      for (int64_t to = 0; to < destinations_; ++to)
        load->by_rank[to / blocks] += of(sender, by_server, to)[1];
      const int32_t* counted = of(sender, by_server, 0) + experts_at();
      for (int64_t& sum : load->by_expert) sum += *counted++;
    }
  }

  // A number of rows and one of assignments.
  [[nodiscard]] const int32_t* of(int64_t sender, Table table, int64_t destination) const {
    return pointer<int32_t>(on_host_) + sender * on_host_.size(1) +
           (table * destinations_ + destination) * 2;
  }

 private:
  [[nodiscard]] int64_t experts_at() const { return tables_ * destinations_ * 2; }

  int64_t destinations_;
  int64_t tables_;
  Tensor all_;
  Tensor own_;
  PendingTensor pending_;
  Tensor on_host_;
};

// The counts set off when the handle is made, and the host waits for them only in `dispatch`. By
// then the schedule has queued other work for the device.
//
// Of two hops only the first, which is the slow one, overlaps with the caller's work. The counts by
// server give every rank the second hop's sizes with no second wait.
class Handle final : public DispatchHandle {
 public:
  Handle(std::shared_ptr<const Routes> routes, const Tensor& keys, const Choices& choices)
      : routes_(std::move(routes)),
        is_relayed_(routes_->relaying.has_value()),
        counts_(*routes_, keys),
        first_(routes_->relaying ? routes_->relaying->between : routes_->last, keys, choices.gates,
               counts_.own(first_table())) {
    counts_.send(*routes_, keys, choices.counts);
  }

  PendingBatch dispatch(const Tensor& x) override {
    counts_.wait(routes_->load.get());
    const int64_t rank = routes_->group->rank();
    const int64_t blocks = routes_->last.blocks;
    for (int64_t i = 0; i < routes_->group->size() * blocks; ++i) {
      const int64_t other = i / blocks;
      const int64_t here = rank * blocks + i % blocks;
      first_.add_sent(other, counts_.of(rank, first_table(), i));
      first_.add_received(other, counts_.of(other, first_table(), here),
                          is_relayed_ ? 0 : for_copies(other, here));
    }
    if (!is_relayed_) return first_.dispatch(x);
    return [this, pending = first_.dispatch(x)] {
      const ExpertBatch relayed = pending().own;
      plan_within(relayed);
      return within_->dispatch(relayed.rows)();
    };
  }

  PendingTensor combine(const Tensor& results) override {
    return first_.combine(is_relayed_ ? within_->combine(results)() : results);
  }

  PendingTensor dispatch_gradient(const Tensor& d_y) override {
    if (!is_relayed_) return first_.dispatch_gradient(d_y);
    return [this, pending = first_.dispatch_gradient(d_y)] {
      return within_->dispatch_gradient(pending())();
    };
  }

  PendingGradients combine_gradients(const ExpertGradients& gradients) override {
    return first_.combine_gradients(is_relayed_ ? within_->combine_gradients(gradients)()
                                                : gradients);
  }

 private:
  [[nodiscard]] Counts::Table first_table() const {
    return is_relayed_ ? Counts::first_hop : Counts::by_server;
  }

  [[nodiscard]] int64_t for_copies(int64_t sender, int64_t destination) const {
    return routes_->has_copies() ? counts_.of(sender, Counts::for_copies, destination)[1] : 0;
  }

  void plan_within(const ExpertBatch& relayed) {
    const Relaying& relaying = routes_->relaying.value();
    const std::vector<int>& here = relaying.host_ranks;
    const int rank = routes_->group->rank();
    within_ = std::make_unique<HopExchange>(routes_->last, relayed.experts, relayed.gates,
                                            relayed.experts.new_empty({std::ssize(here), 2}));
    for (int sender = 0; sender < routes_->group->size(); ++sender) {
      const int64_t relay = relaying.relays[sender];
      for (int local = 0; local < std::ssize(here); ++local) {
        if (relay == rank)
          within_->add_sent(local, counts_.of(sender, Counts::by_server, here[local]));
        if (relay == here[local]) {
          within_->add_received(local, counts_.of(sender, Counts::by_server, rank),
                                for_copies(sender, rank));
        }
      }
    }
  }

  std::shared_ptr<const Routes> routes_;
  bool is_relayed_;
  Counts counts_;
  HopExchange first_;
  std::unique_ptr<HopExchange> within_;
};

class AllToAllDispatcher final : public Dispatcher {
 public:
  explicit AllToAllDispatcher(Routes routes)
      : routes_(std::make_shared<const Routes>(std::move(routes))) {}

  std::unique_ptr<DispatchHandle> plan(const Choices& choices) const override {
    return std::make_unique<Handle>(routes_, routes_->keys_of(choices), choices);
  }

 private:
  std::shared_ptr<const Routes> routes_;
};

// Builds tables with an entry for each key, without waiting for the device.
class Tables {
 public:
  Tables(const Device& device, const Holdings& holdings, const DispatchOptions& options, int rank)
      : device_(device),
        holdings_(holdings),
        blocks_(std::max<int64_t>(1, options.blocks)),
        chosen_(holdings.ranks.size()) {
    std::iota(chosen_.begin(), chosen_.end(), 0);
    if (options.blocks > 0 && !options.copies.empty())
      chosen_ = holdings.chosen_by(rank, options.expected);
  }

  [[nodiscard]] int64_t keys() const { return blocks_ * std::ssize(chosen_); }
  [[nodiscard]] int32_t holding(int64_t key) const { return chosen_[key % std::ssize(chosen_)]; }
  [[nodiscard]] int64_t server(int64_t key) const {
    return holdings_.ranks[holding(key)] * blocks_ + key / std::ssize(chosen_);
  }
  [[nodiscard]] int64_t number(int64_t key) const { return holdings_.numbers[holding(key)]; }

  [[nodiscard]] Tensor upload(const std::vector<int32_t>& values) const {
    Tensor table = at::empty({std::ssize(values)}, at::device(device_.location()).dtype(at::kInt));
    device_.upload(at::tensor(values, at::kInt), table);
    return table;
  }

  [[nodiscard]] Tensor of(const std::function<int64_t(int64_t key)>& entry) const {
    std::vector<int32_t> entries(keys());
    for (int64_t key = 0; key < keys(); ++key) entries[key] = static_cast<int32_t>(entry(key));
    return upload(entries);
  }

  [[nodiscard]] Tensor result_order() const {
    std::vector<int64_t> sorted(keys());
    std::iota(sorted.begin(), sorted.end(), 0);
    std::ranges::sort(sorted, {}, [&](int64_t key) { return std::pair(server(key), number(key)); });
    std::vector<int32_t> positions(keys());
    for (int32_t at = 0; at < keys(); ++at) positions[sorted[at]] = at;
    return upload(positions);
  }

 private:
  const Device& device_;
  const Holdings& holdings_;
  int64_t blocks_;
  std::vector<int32_t> chosen_;  // the holding of each key of one block
};

void add_relays(const Mesh& mesh, const Tables& tables, Routes& routes) {
  const int rank = mesh.expert_group->rank();
  const Relays own = plan_relays(mesh.group_hosts, rank);
  const auto first_hop = [&](int64_t key) { return own.between_hosts[tables.server(key)]; };
  Relaying& relaying = routes.relaying.emplace(Relaying{
      {mesh.expert_group, routes.last.rows, {tables.of(first_hop), tables.of(std::identity())}}});
  for (int other = 0; other < mesh.expert_group->size(); ++other) {
    if (mesh.group_hosts[other] == mesh.group_hosts[rank]) relaying.host_ranks.push_back(other);
    relaying.relays.push_back(plan_relays(mesh.group_hosts, other).between_hosts[rank]);
  }
  routes.last.group = mesh.local_group;
  routes.last.table.destinations = tables.of([&](int64_t key) {
    const int64_t local = own.within_host[tables.server(key)];
    return local < mesh.local_group->size() ? local : -1;
  });
}

}  // namespace

SharedDispatcher make_dispatcher(const Runtime& runtime, const Placement& placement,
                                 const DispatchOptions& options) {
  const std::shared_ptr<Communicator>& group = runtime.mesh.expert_group;
  if (group->size() == 1) return std::make_shared<LocalDispatcher>();
  const Holdings holdings(placement, options.copies);
  const Tables tables(runtime.device, holdings, options, group->rank());
  const ExpertTable servers{tables.of(std::bind_front(&Tables::server, &tables)),
                            tables.of(std::bind_front(&Tables::number, &tables))};
  Routes routes{.group = group,
                .last = {group, runtime.kernels.rows, servers, std::max<int64_t>(1, options.blocks),
                         std::ssize(placement.experts_of(group->rank()))},
                .servers = servers,
                .experts = holdings.experts(),
                .token_block = runtime.kernels.token_block,
                .load = options.load};
  if (!options.copies.empty()) {
    routes.to_copies = {tables.of([&](int64_t key) {
                          return holdings.is_copy[tables.holding(key)] ? tables.server(key) : -1;
                        }),
                        servers.numbers};
  }
  if (options.blocks > 0) {
    routes.last.result_order = tables.result_order();
    return std::make_shared<AllToAllDispatcher>(std::move(routes));
  }
  if (!options.copies.empty()) {
    routes.holdings = {tables.upload(holdings.firsts), servers.destinations,
                       tables.of(std::identity()).narrow(0, 0, holdings.experts()), group->size()};
  }
  if (runtime.mesh.local_group) add_relays(runtime.mesh, tables, routes);
  return std::make_shared<AllToAllDispatcher>(std::move(routes));
}

}  // namespace conclave
