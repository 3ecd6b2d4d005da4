#include "parallel/comm/communicator.h"

#include <ATen/ops/zeros.h>

#include <cstdlib>

namespace conclave {
namespace {

class Finished final : public Work {
  void wait() override {}
};

class SingleRank final : public Communicator {
  std::string backend() const override { return "none"; }
  int rank() const override { return 0; }
  int size() const override { return 1; }
  std::shared_ptr<Communicator> split(int /*colour*/, int /*key*/) override {
    return single_rank();
  }
  Pending all_reduce(const Tensor& /*values*/) override { return std::make_unique<Finished>(); }
  Pending reduce_scatter(const Tensor& /*flat*/) override { return std::make_unique<Finished>(); }
  Pending all_gather(const Tensor& /*flat*/) override { return std::make_unique<Finished>(); }

  Pending all_to_all(const std::vector<AllToAll>& exchanges) override {
    for (const AllToAll& exchange : exchanges) exchange.received.copy_(exchange.sent);
    return std::make_unique<Finished>();
  }

  std::string explain_stall(const std::string& operation) override {
    return operation + " took longer than parallel.timeout_seconds";
  }

  [[noreturn]] void abort(int status) override { std::_Exit(status); }
};

}  // namespace

std::function<Tensor()> Communicator::all_gather_to_host(const Tensor& flat) {
  const Tensor host = flat.cpu();
  return [host, work = std::shared_ptr(all_gather(host))] {
    work->wait();
    return Tensor(host);
  };
}

std::shared_ptr<Communicator> single_rank() { return std::make_shared<SingleRank>(); }

bool on_any_rank(Communicator& group, bool condition) {
  const Tensor count = at::zeros({}, at::kLong).fill_(condition);
  group.all_reduce(count)->wait();
  return count.item<int64_t>() > 0;
}

std::string broadcast_text(Communicator& group, const std::string& text) {
  const bool sends = group.rank() == 0;
  const Tensor length = at::zeros({}, at::kLong).fill_(sends ? std::ssize(text) : 0);
  group.all_reduce(length)->wait();
  const Tensor letters = at::zeros({length.item<int64_t>()}, at::kByte);
  if (sends) std::ranges::copy(text, pointer<uint8_t>(letters));
  group.all_reduce(letters)->wait();
  return {pointer<uint8_t>(letters), pointer<uint8_t>(letters) + letters.numel()};
}

std::vector<std::string> gather_texts(Communicator& group, const std::string& text) {
  const Tensor lengths = at::zeros({group.size()}, at::kLong);
  pointer<int64_t>(lengths)[group.rank()] = std::ssize(text);
  group.all_reduce(lengths)->wait();
  const auto longest = lengths.max().item<int64_t>();
  std::vector<std::string> texts(group.size());
  if (longest == 0) return texts;

  const Tensor padded = at::zeros({group.size() * longest}, at::kByte);
  auto* letters = static_cast<char*>(padded.data_ptr());
  std::ranges::copy(text, letters + group.rank() * longest);
  group.all_gather(padded)->wait();
  for (int rank = 0; rank < group.size(); ++rank) {
    texts[rank].assign(letters + rank * longest, pointer<int64_t>(lengths)[rank]);
  }
  return texts;
}

}  // namespace conclave
