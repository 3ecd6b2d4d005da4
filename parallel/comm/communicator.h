#pragma once

#include <functional>
#include <memory>
#include <span>

#include "core/kernels/tensor.h"

namespace conclave {

// A handle to a collective in progress. Do not touch its tensors until `wait` returns.
class Work {
 public:
  virtual ~Work() = default;

  // After this the result can be used on the tensors' device. A collective that makes no progress
  // for the communicator's timeout ends the job with a message that names it.
  virtual void wait() = 0;
};

using Pending = std::unique_ptr<Work>;

// One tensor of an all-to-all. The rows of `sent` are in order of destination, and those of
// `received` in order of source. The counts are by rank, and are read only when it starts.
struct AllToAll {
  Tensor sent;
  std::span<const int64_t> sent_rows;
  Tensor received;
  std::span<const int64_t> received_rows;
};

// A group of ranks. All of them must start the same collectives in the same order, from one thread.
// Collectives are asynchronous, and take contiguous tensors. A reduction gives bit-identical
// results on every rank.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual std::string backend() const = 0;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // Collective. Ranks that pass the same `colour` form a new group, in the order of their `key`s,
  // and then in their own.
  [[nodiscard]] virtual std::shared_ptr<Communicator> split(int colour, int key) = 0;

  // Sums `values` over the ranks, in place.
  [[nodiscard]] virtual Pending all_reduce(const Tensor& values) = 0;

  // In place. `flat` is size() equal shards. Afterwards shard rank() holds its sum over the ranks,
  // and the other shards are unspecified.
  [[nodiscard]] virtual Pending reduce_scatter(const Tensor& flat) = 0;

  // In place. `flat` is size() equal shards. Each rank supplies shard rank(), and gets all of them.
  [[nodiscard]] virtual Pending all_gather(const Tensor& flat) = 0;

  // The same all-gather, but the result is a tensor on the host, and `flat` is then unspecified.
  // Calling the result waits for that tensor alone, and not for other work on the device.
  [[nodiscard]] virtual std::function<Tensor()> all_gather_to_host(const Tensor& flat);

  // Exchanges all the tensors as one collective.
  [[nodiscard]] virtual Pending all_to_all(const std::vector<AllToAll>& exchanges) = 0;

  // Returns the error message for an operation that has timed out, naming the missing ranks if they
  // can be found. It blocks briefly, and any thread may call it.
  [[nodiscard]] virtual std::string explain_stall(const std::string& operation) = 0;

  // Ends every rank of the job.
  [[noreturn]] virtual void abort(int status) = 0;
};

// Returns a communicator that contains only this rank.
std::shared_ptr<Communicator> single_rank();

// Collective. Returns every rank's text, in rank order. `group` must accept host tensors.
std::vector<std::string> gather_texts(Communicator& group, const std::string& text);

// Collective. Returns whether `condition` is true on any rank. `group` must accept host tensors.
bool on_any_rank(Communicator& group, bool condition);

// Collective. Returns rank 0's text. `group` must accept host tensors.
std::string broadcast_text(Communicator& group, const std::string& text);

}  // namespace conclave
