#pragma once

#include <functional>
#include <map>

#include "core/util/error.h"
#include "parallel/backends/mpi.h"
#include "parallel/estimate/search.h"
#include "parallel/topology/host.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// An input error that every rank is raising at the same point, so the job can end in good order.
class AgreedError : public InputError {
 public:
  using InputError::InputError;
};

// Any other failure that every rank is raising at the same point.
class AgreedFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// This rank's device and communicators, as Job::connect has set them up.
struct Hardware {
  std::unique_ptr<Device> device;
  Precision precision;  // never automatic: on unlike hosts, the leader's choice holds for all
  JobShape shape;
  int64_t ranks_on_device;  // the ranks that share the device's memory
  bool is_oversubscribed;   // some host has more ranks than GPUs, or than cores
  std::string link_remark;  // why the back end is not the fastest one, if it is not
  LayoutChoice layout;
  Mesh mesh;
  GpuOptions gpu;  // it uses no CUTLASS until choose_gpu_kernels says so

  // Gives the keys that follow the hardware their values, for the run's record and for a resume.
  void settle(Config& config) const {
    config.train.precision = precision;
    const int64_t most = most_assignments / (config.sequence_length() * config.moe.top_k);
    if (config.train.is_micro_batch_open)
      config.train.micro_batch_size = std::min(layout.micro_batch_size, most);
  }

  // What to build a model from. It refers to this object, which must outlive the model.
  [[nodiscard]] Runtime runtime(const Config& config) const {
    Runtime made(config, *device, mesh, compute_type(), gpu);
    made.spare_experts = shape.spare_experts;
    return made;
  }
  [[nodiscard]] at::ScalarType compute_type() const { return device->compute_type(precision); }
};

// This process as one rank of a job.
class Job {
 public:
  explicit Job(const MpiSession& session);

  // All ranks, for tensors in host memory.
  [[nodiscard]] const std::shared_ptr<Communicator>& world() const { return world_; }
  [[nodiscard]] const MpiSession& session() const { return session_; }
  [[nodiscard]] const Host& host() const { return host_; }
  [[nodiscard]] bool is_leader() const { return world_->rank() == 0; }

  // Collective. Runs `action` on every rank. If it raises an InputError on any of them, all raise
  // an AgreedError with the first one's message.
  void run_on_all_ranks(const std::function<void()>& action) const;

  // Collective. Like `run_on_all_ranks`, for work that takes one rank long and the others no time:
  // they keep answering each other meanwhile, so no deadline passes. `action` must not communicate.
  void run_with_heartbeat(const std::function<void()>& action) const;

  // Collective. Returns the lowest rank's message that is not empty, or else an empty one.
  [[nodiscard]] std::string first_error(const std::string& own) const;

  // Collective. Raises an AgreedError that names the first fact on which a rank differs from rank
  // 0.
  void expect_same(const std::map<std::string, std::string>& facts) const;

  // Collective. Sets the deadline of every later wait.
  void set_timeout(double seconds);
  [[nodiscard]] const LinkLimits& limits() const { return limits_; }

  // Records the current step, which the message about a missed deadline names.
  void note_step(int64_t step) const { session_.note_step(step); }

  // Collective. Opens the device and forms the groups that the `parallel` section asks for.
  [[nodiscard]] Hardware connect(const Config& config);

  // Writes to standard output, from the leader alone.
  void print(const std::string& text) const;
  // The same, for results that the log may follow. Every rank must have the text.
  void stream(const std::string& text) const;

 private:
  const MpiSession& session_;
  LinkLimits limits_;
  std::shared_ptr<Communicator> world_;
  Host host_;
};

}  // namespace conclave
