// Collectives are built from point-to-point messages. That gives sums a fixed order, lets any
// message go in pieces, and tells us which rank is missing when a deadline passes.

#include "parallel/backends/mpi.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <numeric>

#include "core/util/error.h"
#include "parallel/backends/deadline.h"
#include "parallel/backends/mpi_engine.h"

namespace conclave {
namespace {

// Reductions go a cache's worth at a time, which also bounds their extra memory.
constexpr int64_t reduction_bytes = int64_t{1} << 20;
constexpr int tag_count = 32767;  // the least that MPI guarantees

Deadline deadline_for(const char* call, const LinkLimits& limits) {
  return {limits.timeout_seconds,
          concat("error: ", call, " waited for another rank for longer than ",
                 "parallel.timeout_seconds (", limits.timeout_seconds, ")\n")};
}

// A tensor's stand-in in host memory is the tensor itself if it is there already.
std::function<void()> copy_back(const Tensor& host, const Tensor& original) {
  if (original.is_cpu()) return {};
  return [=] { original.copy_(host); };
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MpiEngine& engine, MpiGroup group)
      : engine_(engine), group_(std::make_shared<MpiGroup>(std::move(group))) {
    const auto held = engine_.lock();
    check_mpi(MPI_Comm_rank(group_->comm, &rank_), "MPI_Comm_rank");
  }

  std::string backend() const override { return "mpi"; }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(group_->world_ranks.size()); }

  // MPI frees the new communicator at the end; freeing it earlier could block during a failure.
  std::shared_ptr<Communicator> split(int colour, int key) override {
    // This exchange has a deadline, and shows that every rank has reached the blocking call.
    const std::vector<std::string> colours = gather_texts(*this, std::to_string(colour));
    const std::vector<std::string> keys = gather_texts(*this, std::to_string(key));
    std::multimap<int, int> members;
    for (int other = 0; other < size(); ++other) {
      if (colours[other] == colours[rank_])
        members.emplace(std::stoi(keys[other]), group_->world_ranks[other]);
    }
    MpiGroup part{.limits = group_->limits};
    for (const auto& [place, member] : members) part.world_ranks.push_back(member);
    {
      const Deadline deadline = deadline_for("MPI_Comm_split", part.limits);
      const auto held = engine_.lock();
      check_mpi(MPI_Comm_split(group_->comm, colour, key, &part.comm), "MPI_Comm_split");
    }
    if (part.world_ranks.size() == 1) return single_rank();
    return std::make_shared<MpiCommunicator>(engine_, std::move(part));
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
    return start("all-reduce", std::move(rounds), copy_back(host, values));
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
    return start("reduce-scatter", std::move(rounds),
                 copy_back(parts[rank_], as_parts(flat)[rank_]));
  }

  Pending all_gather(const Tensor& flat) override {
    const Tensor parts = as_parts(flat.cpu());
    Round round;
    for (int distance = 1; distance < size(); ++distance) {
      const int peer = (rank_ + distance) % size();
      round.sends.push_back({peer, parts[rank_]});
      round.receives.push_back({peer, parts[peer]});
    }
    return start("all-gather", {std::move(round)}, copy_back(parts, as_parts(flat)));
  }

  Pending all_to_all(const std::vector<AllToAll>& exchanges) override {
    Round round;
    std::vector<std::pair<Tensor, Tensor>> own_rows;  // to and from
    std::vector<std::function<void()>> copies;
    for (const auto& [sent, sent_rows, received, received_rows] : exchanges) {
      const Tensor host =
          received.is_cpu()
              ? received
              : received.new_empty(received.sizes(), received.options().device(at::kCPU));
      const auto outgoing = sent.cpu().split_with_sizes({sent_rows.data(), sent_rows.size()});
      const auto incoming = host.split_with_sizes({received_rows.data(), received_rows.size()});
      for (int distance = 1; distance < size(); ++distance) {
        const int peer = (rank_ + distance) % size();
        round.sends.push_back({peer, outgoing[peer]});
        round.receives.push_back({peer, incoming[peer]});
      }
      own_rows.emplace_back(incoming[rank_], outgoing[rank_]);
      if (!received.is_cpu()) copies.push_back(copy_back(host, received));
    }
    Pending pending = start("all-to-all", {std::move(round)}, [copies] {
      for (const std::function<void()>& copy : copies) copy();
    });
    for (const auto& [to, from] : own_rows) to.copy_(from);
    return pending;
  }

  std::string explain_stall(const std::string& operation) override {
    return engine_.explain_stall(operation, group_->limits.timeout_seconds, {});
  }

  [[noreturn]] void abort(int status) override {
    const Deadline deadline(abort_delay_seconds + 2, "", status);  // the launcher may be cut off
    const auto held = engine_.lock();
    MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
  }

 private:
  [[nodiscard]] Tensor as_parts(const Tensor& flat) const {
    return flat.view({size(), flat.numel() / size()});
  }

  Pending start(const char* name, std::vector<Round> rounds, std::function<void()> on_arrival) {
    tag_ = (tag_ + 1) % tag_count;
    return engine_.start({name, group_, tag_, std::move(rounds)}, std::move(on_arrival));
  }

  MpiEngine& engine_;
  std::shared_ptr<const MpiGroup> group_;
  int rank_ = 0;
  int tag_ = 0;
};

}  // namespace

MpiSession::MpiSession() {
  // Without a launcher, MPI_Init would start a daemon and probe the network, for nothing.
  const std::array variables{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"};
  if (std::ranges::none_of(variables, [](const char* name) { return std::getenv(name); })) return;
  int is_started = 0;
  check_mpi(MPI_Initialized(&is_started), "MPI_Initialized");
  if (is_started != 0) {
    guard_.dismiss();
    fail("MPI has been started in this process already. Conclave starts and ends MPI itself: make ",
         "one conclave::Session, and do not call MPI_Init");
  }
  // Over TCP, Open MPI asks before it sends a large message, and the answer queues behind earlier
  // data while the link then stands idle. A first megabyte sent unasked covers that wait.
  for (const char* limit : {"eager_limit", "rndv_eager_limit", "max_send_size"}) {
    setenv(concat("OMPI_MCA_btl_tcp_", limit).c_str(), "1048576", /*replace=*/0);
  }
  // This also holds back the abort with which Open MPI itself answers a broken connection.
  setenv("OMPI_MCA_opal_abort_delay", concat(abort_delay_seconds).c_str(), /*replace=*/0);
  const Deadline deadline = deadline_for("MPI_Init", {});
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread");
  if (provided < MPI_THREAD_SERIALIZED) fail("this MPI was built without support for threads");
  check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  engine_ = std::make_unique<MpiEngine>();
}

MpiSession::~MpiSession() = default;

void MpiSession::finish(const LinkLimits& limits) {
  if (!std::exchange(engine_, {})) return;
  const Deadline deadline = deadline_for("MPI_Finalize", limits);
  check_mpi(MPI_Finalize(), "MPI_Finalize");
  guard_.dismiss();
}

std::shared_ptr<Communicator> MpiSession::world(const LinkLimits& limits) const {
  if (!engine_ || engine_->ranks() == 1) return single_rank();
  MpiGroup group{MPI_COMM_WORLD, std::vector<int>(engine_->ranks()), limits};
  std::iota(group.world_ranks.begin(), group.world_ranks.end(), 0);
  return std::make_shared<MpiCommunicator>(*engine_, std::move(group));
}

void MpiSession::note_step(int64_t step) const {
  if (engine_) engine_->note_step(step);
}

void MpiSession::check_launch() const {
  if (engine_ && engine_->ranks() > 1) return;
  // The innermost launcher counts: under mpirun, the tasks of Slurm's step are its daemons.
  for (const std::string name : {"OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    const char* text = std::getenv(name.c_str());
    const bool is_slurm = name.starts_with("SLURM");
    // The shell of `srun --pty` is the only one of the step's tasks that runs commands.
    if (!text || (is_slurm && std::getenv("SLURM_PTY_PORT"))) continue;
    if (std::strtoll(text, nullptr, 10) < 2) return;
    reject(is_slurm ? "Slurm" : "the launcher", " started ", text, " tasks that MPI has not ",
           "joined, so each would be a separate job of one rank. To make them one job, use ",
           is_slurm ? "`srun --mpi=pmix`" : "the mpirun of " + library_version(),
           ", or `conclave launch`, as scripts/launch does. For separate jobs, unset ", name);
  }
}

std::string MpiSession::library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace conclave
