// P is the size of the expert group, and S the number of rows that this rank sends.

#include "parallel/all_to_all_dispatcher.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <numeric>

namespace conclave {
namespace {

struct Traffic {
  std::shared_ptr<Communicator> group;
  std::vector<int64_t> sent_rows;  // by member
  std::vector<int64_t> received_rows;

  [[nodiscard]] Tensor outwards(const Tensor& rows) const {
    return exchange(rows, sent_rows, received_rows);
  }

  [[nodiscard]] Tensor back(const Tensor& rows) const {
    return exchange(rows, received_rows, sent_rows);
  }

  [[nodiscard]] Tensor exchange(const Tensor& rows, const std::vector<int64_t>& to,
                                const std::vector<int64_t>& from) const {
    Tensor arrived = rows.new_empty({std::reduce(from.begin(), from.end()), rows.size(1)});
    group->all_to_all(rows, to, arrived, from)->wait();
    return arrived;
  }
};

class AllToAllRoute final : public Route {
 public:
  struct Order {
    Tensor tokens;  // [S, 1]: the token in each row that is sent
    Tensor slots;   // [N, P]: the row in which each token goes to each member, or -1
  };

  AllToAllRoute(Tensor experts, int64_t assignments, Order order, Traffic traffic,
                const RowsKernel& rows)
      : Route(std::move(experts), assignments),
        order_(std::move(order)),
        traffic_(std::move(traffic)),
        rows_(rows) {}

  Tensor dispatch(const Tensor& by_token) const override {
    return traffic_.outwards(rows_.collect(by_token, order_.tokens));
  }

  Tensor combine(const Tensor& by_row) const override {
    return rows_.collect(traffic_.back(by_row), order_.slots);
  }

 private:
  Order order_;
  Traffic traffic_;
  const RowsKernel& rows_;
};

class AllToAllDispatcher final : public Dispatcher {
 public:
  AllToAllDispatcher(const Mesh& mesh, std::shared_ptr<const RowsKernel> rows, at::Device device)
      : group_(mesh.expert_group),
        rows_(std::move(rows)),
        owners_(at::tensor(mesh.placement.owners(), at::kLong).to(device)),
        numbers_here_(at::tensor(mesh.placement.local_numbers(), at::kInt)
                          .to(device)
                          .masked_fill(owners_.ne(group_->rank()), -1)) {}

  std::unique_ptr<Route> plan(const Tensor& experts) const override {
    const int64_t tokens = experts.size(0);
    const int64_t members = group_->size();
    const Tensor owners = look_up(owners_, experts).t();
    // [P, N]: how many of each token's experts each member holds.
    const Tensor visits = owners.new_zeros({members, tokens})
                              .scatter_add_(0, owners, owners.new_ones(owners.sizes()));
    const Tensor goes = visits.gt(0);

    // [2, P, 2]: outgoing and incoming, by member, rows and assignments.
    const Tensor outgoing = at::stack({goes.sum(1), visits.sum(1)}, 1);
    const Tensor incoming = outgoing.new_empty(outgoing.sizes());
    const std::vector<int64_t> one_each(members, 1);
    group_->all_to_all(outgoing, one_each, incoming, one_each)->wait();
    const Tensor on_host = at::stack({outgoing, incoming}).cpu();  // the one host synchronisation
    const auto counts = on_host.accessor<int64_t, 3>();
    Traffic traffic{.group = group_};
    int64_t sent = 0;
    int64_t assignments = 0;
    for (int64_t member = 0; member < members; ++member) {
      sent += traffic.sent_rows.emplace_back(counts[0][member][0]);
      traffic.received_rows.push_back(counts[1][member][0]);
      assignments += counts[1][member][1];
    }

    AllToAllRoute::Order order{
        .tokens = goes.nonzero_static(sent).narrow(1, 1, 1).to(at::kInt).contiguous(),
        .slots =
            goes.flatten().cumsum(0, at::kInt).view_as(goes).mul_(goes).sub_(1).t().contiguous()};
    const Tensor arrived = traffic.outwards(experts.index_select(0, order.tokens.flatten()));
    return std::make_unique<AllToAllRoute>(look_up(numbers_here_, arrived), assignments,
                                           std::move(order), std::move(traffic), *rows_);
  }

 private:
  static Tensor look_up(const Tensor& table, const Tensor& experts) {
    return table.index_select(0, experts.flatten()).view(experts.sizes());
  }

  std::shared_ptr<Communicator> group_;
  std::shared_ptr<const RowsKernel> rows_;
  Tensor owners_;        // [E] int64
  Tensor numbers_here_;  // [E] int32: the local number, or -1
};

}  // namespace

std::unique_ptr<Dispatcher> make_dispatcher(const Mesh& mesh,
                                            std::shared_ptr<const RowsKernel> rows,
                                            at::Device device) {
  if (mesh.expert_group->size() == 1) return std::make_unique<LocalDispatcher>();
  return std::make_unique<AllToAllDispatcher>(mesh, std::move(rows), device);
}

}  // namespace conclave
