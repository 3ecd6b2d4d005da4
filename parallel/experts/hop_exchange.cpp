#include "parallel/experts/hop_exchange.h"

#include <numeric>

namespace conclave {
namespace {

int64_t total(const std::vector<int64_t>& counts) {
  return std::reduce(counts.begin(), counts.end());
}

}  // namespace

HopExchange::HopExchange(Hop hop, const Tensor& experts, const Tensor& gates, const Tensor& counts)
    : hop_(std::move(hop)), plan_(hop_.rows->plan_send(experts, gates, hop_.table, counts)) {
  if (keeps_apart()) result_slots_ = hop_.rows->sort_choices(experts, hop_.result_order);
}

void HopExchange::add_sent(int64_t to, const int32_t* counts) {
  rows_.sent[to] += counts[0];
  assignments_.sent[to] += counts[1];
}

void HopExchange::add_received(int64_t from, const int32_t* counts, int64_t for_copies) {
  rows_.received[from] += counts[0];
  assignments_.received[from] += counts[1];
  const auto add = [&](ExpertBatch& batch, int64_t assignments) {
    batch.assignments += assignments;
    if (keeps_apart() && counts[0] > 0) batch.parts.push_back({counts[0], assignments});
  };
  add(expected_.own, counts[1] - for_copies);
  add(expected_.for_copies, for_copies);
}

// Rows, experts and gates go in one all-to-all.
PendingBatch HopExchange::dispatch(const Tensor& x) {
  const int64_t rows = total(rows_.sent);
  plan_.tokens = plan_.tokens.narrow(0, 0, rows);
  const auto pending = start({outwards(hop_.rows->gather_sum(x, plan_.tokens)),
                              outwards(std::exchange(plan_.experts, {}).narrow(0, 0, rows)),
                              outwards(std::exchange(plan_.gates, {}).narrow(0, 0, rows))});
  return [pending, expected = expected_, owned = hop_.own_experts] {
    const std::vector<Tensor> received = pending();
    Arrivals arrivals = expected;
    for (ExpertBatch* batch : {&arrivals.own, &arrivals.for_copies}) {
      batch->rows = received[0];
      batch->experts = received[1];
      batch->gates = received[2];
    }
    if (arrivals.for_copies.assignments > 0) {
      arrivals.for_copies.experts = received[1].sub(owned).clamp_min_(-1);
      received[1].masked_fill_(received[1].ge(owned), -1);
    }
    return arrivals;
  };
}

PendingTensor HopExchange::combine(const Tensor& results) {
  return [this, pending = start({back(results, result_splits())})] {
    return sum_results(pending()[0]);
  };
}

PendingTensor HopExchange::dispatch_gradient(const Tensor& d_y) {
  return [pending = start({outwards(hop_.rows->gather_sum(d_y, plan_.tokens))})] {
    return pending()[0];
  };
}

PendingGradients HopExchange::combine_gradients(const ExpertGradients& gradients) {
  return [this,
          pending = start({back(gradients.rows, result_splits()), back(gradients.gates, rows_)})] {
    const std::vector<Tensor> returned = pending();
    return ExpertGradients{sum_results(returned[0]),
                           hop_.rows->gather_sum(returned[1], plan_.slots)};
  };
}

Tensor HopExchange::sum_results(const Tensor& returned) const {
  return hop_.rows->gather_sum(returned, keeps_apart() ? result_slots_ : plan_.slots);
}

AllToAll HopExchange::outwards(const Tensor& sent) const {
  return {sent, rows_.sent, sent.new_empty({total(rows_.received), sent.size(1)}), rows_.received};
}

AllToAll HopExchange::back(const Tensor& sent, const Splits& splits) {
  return {sent, splits.received, sent.new_empty({total(splits.sent), sent.size(1)}), splits.sent};
}

std::function<std::vector<Tensor>()> HopExchange::start(const std::vector<AllToAll>& all) const {
  std::vector<Tensor> received(all.size());
  std::ranges::transform(all, received.begin(), &AllToAll::received);
  return [received, work = std::shared_ptr(hop_.group->all_to_all(all))] {
    work->wait();
    return received;
  };
}

}  // namespace conclave
