#include "parallel/comm/collective_check.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

namespace conclave {
namespace {

class Checks {
 public:
  Checks(Communicator& group, at::Device device, int64_t size)
      : group_(group), device_(device), size_(size), rank_(group.rank()), ranks_(group.size()) {}

  [[nodiscard]] bool all_reduce() const {
    bool passed = true;
    for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kLong}) {
      const Tensor values = pattern(rank_, size_).to(type);
      group_.all_reduce(values)->wait();
      passed = values.equal(sum_of_patterns(size_).to(type)) && passed;
    }
    return passed;
  }

  [[nodiscard]] bool reduce_scatter() const {
    const Tensor flat = pattern(rank_, size_ * ranks_);
    group_.reduce_scatter(flat)->wait();
    return own_part(flat).equal(own_part(sum_of_patterns(flat.numel())));
  }

  [[nodiscard]] bool all_gather() const {
    const Tensor expected = pattern(0, size_ * ranks_).to(at::kBFloat16);
    const Tensor flat = expected.new_zeros(expected.sizes());
    own_part(flat).copy_(own_part(expected));
    group_.all_gather(flat)->wait();
    return flat.equal(expected);
  }

  // Message sizes differ between pairs of ranks, and some are zero.
  [[nodiscard]] bool all_to_all() const {
    constexpr int64_t width = 3;
    const auto message = [&](int64_t from, int64_t to) {
      const int64_t rows = (2 * from + to + 1) % 3 * (size_ / width + from);
      return pattern(from * ranks_ + to, rows * width).view({rows, width});
    };
    std::vector<Tensor> outgoing;
    std::vector<Tensor> incoming;
    std::vector<int64_t> sent_rows;
    std::vector<int64_t> received_rows;
    for (int64_t peer = 0; peer < ranks_; ++peer) {
      sent_rows.push_back(outgoing.emplace_back(message(rank_, peer)).size(0));
      received_rows.push_back(incoming.emplace_back(message(peer, rank_)).size(0));
    }
    const Tensor expected = at::cat(incoming);
    const Tensor received = expected.new_zeros(expected.sizes());
    group_.all_to_all({{at::cat(outgoing), sent_rows, received, received_rows}})->wait();
    return received.equal(expected);
  }

  // Splits into even and odd ranks, and runs all-reduces on the subgroup and the group at once.
  [[nodiscard]] bool split() const {
    const std::shared_ptr<Communicator> part = group_.split(static_cast<int>(rank_ % 2), 0);
    const Tensor in_part = pattern(part->rank(), size_);
    const Tensor in_whole = pattern(rank_, size_);
    const Pending first = part->all_reduce(in_part);
    const Pending second = group_.all_reduce(in_whole);
    first->wait();
    second->wait();
    return part->rank() == rank_ / 2 && part->size() == (ranks_ + 1 - rank_ % 2) / 2 &&
           in_part.equal(Checks(*part, device_, size_).sum_of_patterns(size_)) &&
           in_whole.equal(sum_of_patterns(size_));
  }

 private:
  // Returns small integers, so that every sum is exact.
  [[nodiscard]] Tensor pattern(int64_t origin, int64_t count) const {
    return at::arange(count, at::device(device_).dtype(at::kLong))
        .add_(7 * origin)
        .remainder_(251)
        .to(at::kFloat);
  }

  [[nodiscard]] Tensor sum_of_patterns(int64_t count) const {
    Tensor sum = pattern(0, count);
    for (int64_t origin = 1; origin < ranks_; ++origin) sum.add_(pattern(origin, count));
    return sum;
  }

  [[nodiscard]] Tensor own_part(const Tensor& flat) const { return flat.view({ranks_, -1})[rank_]; }

  Communicator& group_;
  at::Device device_;
  int64_t size_;
  int64_t rank_;
  int64_t ranks_;
};

}  // namespace

std::vector<CollectiveResult> check_collectives(Communicator& group, at::Device device,
                                                int64_t size) {
  const Checks checks(group, device, size);
  return {{"all-reduce", checks.all_reduce()},
          {"reduce-scatter", checks.reduce_scatter()},
          {"all-gather", checks.all_gather()},
          {"all-to-all", checks.all_to_all()},
          {"split", checks.split()}};
}

}  // namespace conclave
