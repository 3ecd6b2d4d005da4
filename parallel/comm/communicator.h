#pragma once

#include <memory>
#include <span>

#include "core/kernels/tensor.h"

namespace conclave {

// A collective that has been started. Its tensors must be left alone until `wait` returns.
class Work {
 public:
  virtual ~Work() = default;

  // After this the result can be used on the tensors' device. A collective that makes no progress
  // for the communicator's timeout ends the job with a message that names it.
  virtual void wait() = 0;
};

using Pending = std::unique_ptr<Work>;

// A group of ranks. All of them start the same collectives in the same order, from one thread.
// Those run on while the caller computes. Tensors are contiguous. Every rank gets the same bits
// from a reduction.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual std::string backend() const = 0;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // Ranks of one colour form a group, in their present order.
  [[nodiscard]] virtual std::shared_ptr<Communicator> split(int colour) = 0;

  [[nodiscard]] virtual Pending all_reduce(const Tensor& values) = 0;

  // `flat` is size() equal parts. Afterwards part rank() holds its sum; the others are unspecified.
  [[nodiscard]] virtual Pending reduce_scatter(const Tensor& flat) = 0;

  // `flat` is size() equal parts. Each rank supplies part rank(), and gets all of them.
  [[nodiscard]] virtual Pending all_gather(const Tensor& flat) = 0;

  // The rows of `sent` are in order of destination, and those of `received` in order of source.
  [[nodiscard]] virtual Pending all_to_all(const Tensor& sent, std::span<const int64_t> sent_rows,
                                           const Tensor& received,
                                           std::span<const int64_t> received_rows) = 0;

  // The message for an operation whose deadline has passed, with the missing ranks as far as they
  // can be found. It takes a moment, and any thread may call it.
  [[nodiscard]] virtual std::string explain_stall(const std::string& operation) = 0;

  // Ends every rank of the job.
  [[noreturn]] virtual void abort(int status) = 0;
};

// The group of one rank.
std::shared_ptr<Communicator> single_rank();

// Every rank's text, in order of rank. For a communicator that takes host tensors.
std::vector<std::string> gather_texts(Communicator& group, const std::string& text);

// Whether it holds on any rank, likewise.
bool on_any_rank(Communicator& group, bool condition);

// Rank 0's text, likewise.
std::string broadcast_text(Communicator& group, const std::string& text);

}  // namespace conclave
