// Collectives are built from point-to-point messages. That gives sums a fixed order, lets any
// message go in pieces, and tells us which rank is missing when a deadline passes.

#include "parallel/backends/mpi.h"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <set>
#include <thread>

#include "core/util/error.h"
#include "core/util/stopwatch.h"

namespace conclave {
namespace {

// Reductions go a cache's worth at a time, which also bounds their extra memory.
constexpr int64_t reduction_bytes = int64_t{1} << 20;
constexpr int tag_count = 32767;  // the least that MPI guarantees

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(call, " failed: ", text.data());
}

struct Group {
  MPI_Comm comm;
  std::vector<int> world_ranks;
  LinkLimits limits;
};

struct Transfer {
  int peer;
  Tensor data;
};

// Messages that travel together, and what to do once they have all arrived.
struct Round {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  std::function<void()> then;
};

// The first round starts at once; `wait` drives the others.
class Exchange final : public Work {
 public:
  Exchange(const char* name, std::shared_ptr<const Group> group, int tag, std::vector<Round> rounds)
      : name_(name), group_(std::move(group)), tag_(tag), rounds_(std::move(rounds)) {
    start_round();
  }

  void wait() override {
    while (current_ < rounds_.size()) {
      await_messages();
      if (rounds_[current_].then) rounds_[current_].then();
      ++current_;
      start_round();
    }
  }

 private:
  void start_round() {
    requests_.clear();
    peers_.clear();
    if (current_ == rounds_.size()) return;
    for (const Transfer& transfer : rounds_[current_].receives) post(MPI_Irecv, transfer);
    for (const Transfer& transfer : rounds_[current_].sends) post(MPI_Isend, transfer);
  }

  template <class Call>
  void post(Call call, const Transfer& transfer) {
    const auto bytes = static_cast<int64_t>(transfer.data.nbytes());
    for (int64_t done = 0; done < bytes; done += group_->limits.piece_bytes) {
      const auto count = static_cast<int>(std::min(group_->limits.piece_bytes, bytes - done));
      peers_.push_back(transfer.peer);
      check(call(static_cast<char*>(transfer.data.data_ptr()) + done, count, MPI_BYTE,
                 transfer.peer, tag_, group_->comm, &requests_.emplace_back()),
            name_);
    }
  }

  void await_messages() {
    std::vector<int> completed(requests_.size());
    for (Stopwatch idle; !requests_.empty();) {
      int count = 0;
      check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                         completed.data(), MPI_STATUSES_IGNORE),
            name_);
      if (count == MPI_UNDEFINED) return;
      if (count > 0) {
        idle = {};
      } else if (idle.seconds() > group_->limits.timeout_seconds) {
        report_timeout();
      } else if (idle.seconds() > 0.001) {
        // Spinning would slow the rank that we wait for, if it shares our core.
        std::this_thread::sleep_for(std::chrono::microseconds(10));
      } else {
        std::this_thread::yield();
      }
    }
  }

  [[noreturn]] void report_timeout() const {
    std::set<int> missing;
    for (size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] != MPI_REQUEST_NULL) missing.insert(group_->world_ranks[peers_[i]]);
    }
    std::string list;
    for (const int rank : missing) list += concat(list.empty() ? "" : ", ", rank);
    fail(name_, " waited for rank ", list, " for longer than parallel.timeout_seconds (",
         group_->limits.timeout_seconds, ")");
  }

  const char* name_;
  std::shared_ptr<const Group> group_;
  int tag_;
  std::vector<Round> rounds_;
  size_t current_ = 0;
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
};

// A tensor's stand-in in host memory is the tensor itself if it is there already.
Round copy_back(const Tensor& host, const Tensor& original) {
  return {.then = [=] {
    if (!original.is_cpu()) original.copy_(host);
  }};
}

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(Group group) : group_(std::make_shared<Group>(std::move(group))) {
    check(MPI_Comm_rank(group_->comm, &rank_), "MPI_Comm_rank");
  }

  std::string backend() const override { return "mpi"; }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(group_->world_ranks.size()); }

  // MPI frees the new communicator at the end; freeing it earlier could block during a failure.
  std::shared_ptr<Communicator> split(int colour) override {
    // This exchange has a deadline, and shows that every rank has reached the blocking call.
    const std::vector<std::string> colours = gather_texts(*this, std::to_string(colour));
    Group part{.limits = group_->limits};
    for (int other = 0; other < size(); ++other) {
      if (colours[other] == colours[rank_]) part.world_ranks.push_back(group_->world_ranks[other]);
    }
    check(MPI_Comm_split(group_->comm, colour, rank_, &part.comm), "MPI_Comm_split");
    if (part.world_ranks.size() == 1) return single_rank();
    return std::make_shared<MpiCommunicator>(std::move(part));
  }

  // Up a binomial tree to rank 0, and down again. Meant for small tensors.
  Pending all_reduce(const Tensor& values) override {
    const Tensor host = values.cpu();
    const Tensor incoming = host.new_empty(host.sizes());
    const int parent = rank_ & (rank_ - 1);
    const int reach = rank_ == 0 ? size() : rank_ - parent;
    std::vector<Round> rounds;
    Round downwards;
    for (int step = 1; step < reach && rank_ + step < size(); step *= 2) {
      rounds.push_back({{}, {{rank_ + step, incoming}}, [=] { host.add_(incoming); }});
      downwards.sends.push_back({rank_ + step, host});
    }
    if (rank_ != 0) {
      rounds.push_back({.sends = {{parent, host}}});
      rounds.push_back({.receives = {{parent, host}}});
    }
    rounds.push_back(std::move(downwards));
    rounds.push_back(copy_back(host, values));
    return start("all-reduce", std::move(rounds));
  }

  Pending reduce_scatter(const Tensor& flat) override {
    const Tensor parts = as_parts(flat.cpu());
    const int64_t length = parts.size(1);
    const int64_t piece = reduction_bytes / flat.element_size();
    const Tensor buffer = parts.new_empty({std::min(piece, length)});
    std::vector<Round> rounds;
    for (int64_t start = 0; start < length; start += piece) {
      const Tensor columns = parts.slice(1, start, start + piece);
      const Tensor sum = columns[rank_];
      const Tensor incoming = buffer.narrow(0, 0, sum.numel());
      for (int distance = 1; distance < size(); ++distance) {
        const int to = (rank_ + distance) % size();
        const int from = (rank_ + size() - distance) % size();
        rounds.push_back({{{to, columns[to]}}, {{from, incoming}}, [=] { sum.add_(incoming); }});
      }
    }
    rounds.push_back(copy_back(parts[rank_], as_parts(flat)[rank_]));
    return start("reduce-scatter", std::move(rounds));
  }

  Pending all_gather(const Tensor& flat) override {
    const Tensor parts = as_parts(flat.cpu());
    Round round = copy_back(parts, as_parts(flat));
    for (int distance = 1; distance < size(); ++distance) {
      const int peer = (rank_ + distance) % size();
      round.sends.push_back({peer, parts[rank_]});
      round.receives.push_back({peer, parts[peer]});
    }
    return start("all-gather", {std::move(round)});
  }

  Pending all_to_all(const Tensor& sent, std::span<const int64_t> sent_rows, const Tensor& received,
                     std::span<const int64_t> received_rows) override {
    const Tensor host = received.is_cpu() ? received
                                          : received.new_empty(received.sizes(),
                                                               received.options().device(at::kCPU));
    const auto outgoing = sent.cpu().split_with_sizes({sent_rows.data(), sent_rows.size()});
    const auto incoming = host.split_with_sizes({received_rows.data(), received_rows.size()});
    Round round = copy_back(host, received);
    for (int distance = 1; distance < size(); ++distance) {
      const int peer = (rank_ + distance) % size();
      round.sends.push_back({peer, outgoing[peer]});
      round.receives.push_back({peer, incoming[peer]});
    }
    Pending pending = start("all-to-all", {std::move(round)});
    incoming[rank_].copy_(outgoing[rank_]);
    return pending;
  }

  [[noreturn]] void abort(int status) override {
    MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
  }

 private:
  [[nodiscard]] Tensor as_parts(const Tensor& flat) const {
    return flat.view({size(), flat.numel() / size()});
  }

  Pending start(const char* name, std::vector<Round> rounds) {
    tag_ = (tag_ + 1) % tag_count;
    return std::make_unique<Exchange>(name, group_, tag_, std::move(rounds));
  }

  std::shared_ptr<const Group> group_;
  int rank_ = 0;
  int tag_ = 0;
};

}  // namespace

MpiSession::MpiSession() {
  // Without a launcher, MPI_Init would start a daemon and probe the network, for nothing.
  const std::array variables{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"};
  started_ = std::ranges::any_of(variables, [](const char* name) { return std::getenv(name); });
  if (!started_) return;
  int provided = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "MPI_Init_thread");
  check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
}

void MpiSession::finish() {
  if (std::exchange(started_, false)) check(MPI_Finalize(), "MPI_Finalize");
}

std::shared_ptr<Communicator> MpiSession::world(const LinkLimits& limits) const {
  int size = 1;
  if (started_) check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  if (size == 1) return single_rank();
  Group group{MPI_COMM_WORLD, std::vector<int>(size), limits};
  std::iota(group.world_ranks.begin(), group.world_ranks.end(), 0);
  return std::make_shared<MpiCommunicator>(std::move(group));
}

std::string MpiSession::library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace conclave
