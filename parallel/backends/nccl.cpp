// All groups of a process queue their collectives on one stream, apart from the one that computes.
// Ranks start collectives in one order, so that stream runs them in one order and none can
// deadlock.

#include "parallel/backends/nccl.h"

#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <cstdio>
#include <cstring>

#include "core/util/error.h"
#include "parallel/backends/deadline.h"
#include "parallel/backends/watchdog.h"

namespace conclave {
namespace {

using c10::cuda::CUDAStream;

ncclDataType_t type_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return ncclFloat32;
    case at::kDouble:
      return ncclFloat64;
    case at::kBFloat16:
      return ncclBfloat16;
    case at::kInt:
      return ncclInt32;
    case at::kLong:
      return ncclInt64;
    default:
      fail("NCCL cannot add tensors of type ", tensor.scalar_type());
  }
}

// The point that a stream's queue has reached so far.
class Event {
 public:
  explicit Event(const CUDAStream& stream) {
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    event_ = {event, cudaEventDestroy};
    C10_CUDA_CHECK(cudaEventRecord(event, stream));
  }

  // Makes the stream, not the host, wait.
  [[nodiscard]] cudaError_t hold(const CUDAStream& stream) const {
    return cudaStreamWaitEvent(stream, event_.get());
  }

  [[nodiscard]] bool has_passed() const {
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status != cudaErrorNotReady) C10_CUDA_CHECK(status);
    return status == cudaSuccess;
  }

 private:
  std::shared_ptr<CUevent_st> event_;
};

// It keeps its tensors until the computing stream has been told to wait for the collective. The
// allocator reuses memory in that stream's order, so nothing can overwrite them early.
class Queued final : public Work {
 public:
  Queued(Event end, const CUDAStream& computing, std::vector<Tensor> tensors)
      : end_(std::move(end)), computing_(computing), tensors_(std::move(tensors)) {}

  ~Queued() override {
    if (!tensors_.empty()) std::ignore = end_.hold(computing_);
  }

  void wait() override {
    C10_CUDA_CHECK(end_.hold(computing_));
    tensors_.clear();
  }

 private:
  Event end_;
  CUDAStream computing_;
  std::vector<Tensor> tensors_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<Communicator> bootstrap, double timeout_seconds,
                   const CUDAStream& stream)
      : bootstrap_(std::move(bootstrap)), timeout_seconds_(timeout_seconds), stream_(stream) {
    ncclUniqueId id{};
    if (rank() == 0) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    std::ranges::copy(broadcast_text(*bootstrap_, {id.internal, sizeof id.internal}), id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // or a lost rank could block a call for ever
    settle(ncclCommInitRankConfig(&comm_, size(), id, rank(), &config), "connecting with NCCL");
    watchdog_.emplace(
        timeout_seconds,
        [this](const std::string& name) { return bootstrap_->explain_stall(name); },
        [this](const std::string& message) { give_up(message); });
  }

  // Closing waits for the other ranks, which is no use while the job is failing.
  ~NcclCommunicator() override {
    if (std::uncaught_exceptions() > 0) return;
    try {
      stream_.synchronize();
      watchdog_.reset();
      settle(ncclCommFinalize(comm_), "closing NCCL");
      check(ncclCommDestroy(comm_), "closing NCCL");
    } catch (const std::exception& error) {
      give_up(error.what());
    }
  }

  std::string backend() const override { return "nccl"; }
  int rank() const override { return bootstrap_->rank(); }
  int size() const override { return bootstrap_->size(); }

  std::shared_ptr<Communicator> split(int colour) override {
    std::shared_ptr<Communicator> part = bootstrap_->split(colour);
    if (part->size() == 1) return part;
    return std::make_shared<NcclCommunicator>(std::move(part), timeout_seconds_, stream_);
  }

  Pending all_reduce(const Tensor& values) override {
    return queue("all-reduce", {values}, [&] {
      return ncclAllReduce(values.data_ptr(), values.data_ptr(), values.numel(), type_of(values),
                           ncclSum, comm_, stream_);
    });
  }

  Pending reduce_scatter(const Tensor& flat) override {
    const Tensor own = own_part(flat);
    return queue("reduce-scatter", {flat}, [&] {
      return ncclReduceScatter(flat.data_ptr(), own.data_ptr(), own.numel(), type_of(flat), ncclSum,
                               comm_, stream_);
    });
  }

  Pending all_gather(const Tensor& flat) override {
    const Tensor own = own_part(flat);
    return queue("all-gather", {flat}, [&] {
      return ncclAllGather(own.data_ptr(), flat.data_ptr(), own.nbytes(), ncclUint8, comm_,
                           stream_);
    });
  }

  Pending all_to_all(const Tensor& sent, std::span<const int64_t> sent_rows, const Tensor& received,
                     std::span<const int64_t> received_rows) override {
    const auto outgoing = sent.split_with_sizes({sent_rows.data(), sent_rows.size()});
    const auto incoming = received.split_with_sizes({received_rows.data(), received_rows.size()});
    return queue("all-to-all", {sent, received}, [&] {
      check(ncclGroupStart(), "all-to-all");
      for (int peer = 0; peer < size(); ++peer) {
        if (const Tensor& rows = outgoing[peer]; rows.numel() > 0) {
          check(ncclSend(rows.data_ptr(), rows.nbytes(), ncclUint8, peer, comm_, stream_),
                "sending");
        }
        if (const Tensor& rows = incoming[peer]; rows.numel() > 0) {
          check(ncclRecv(rows.data_ptr(), rows.nbytes(), ncclUint8, peer, comm_, stream_),
                "receiving");
        }
      }
      return ncclGroupEnd();
    });
  }

  std::string explain_stall(const std::string& operation) override {
    return bootstrap_->explain_stall(operation);
  }

  [[noreturn]] void abort(int status) override {
    bootstrap_->abort(status);
    std::_Exit(status);
  }

 private:
  [[nodiscard]] Tensor own_part(const Tensor& flat) const {
    return flat.view({size(), flat.numel() / size()})[rank()];
  }

  static void check(ncclResult_t result, const char* action) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    fail(action, " failed: ", ncclGetErrorString(result), ". ", ncclGetLastError(nullptr),
         " (NCCL_DEBUG=INFO shows more)");
  }

  // Whether the last call is still being carried out. Raises any error that NCCL has met since.
  [[nodiscard]] bool is_busy(const char* action) const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state), action);
    check(state, action);
    return state == ncclInProgress;
  }

  // A call on a non-blocking communicator may return before its work is in the stream.
  void settle(ncclResult_t result, const char* action) const {
    check(result, action);
    for (const Stopwatch waiting; is_busy(action); std::this_thread::yield()) {
      if (waiting.seconds() > timeout_seconds_) fail(bootstrap_->explain_stall(action));
    }
  }

  Pending queue(const char* name, std::vector<Tensor> tensors,
                const std::function<ncclResult_t()>& call) {
    const CUDAStream computing = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(Event(computing).hold(stream_));
    const Event start(stream_);
    {
      const std::scoped_lock lock(calling_);
      settle(call(), name);
    }
    const Event end(stream_);
    watchdog_->watch(name, [this, name, start, end] {
      c10::cuda::set_device(stream_.device_index());  // or this thread would open the first GPU
      std::ignore = is_busy(name);
      if (end.has_passed()) return Watchdog::State::finished;
      return start.has_passed() ? Watchdog::State::running : Watchdog::State::queued;
    });
    return std::make_unique<Queued>(end, computing, std::move(tensors));
  }

  // The main thread may be blocked on the GPU. So this process just ends, and the launcher ends
  // the others.
  [[noreturn]] void give_up(const std::string& message) {
    std::fputs(concat("error: ", message, "\n").c_str(), stderr);
    std::this_thread::sleep_for(std::chrono::seconds(abort_delay_seconds));
    const Deadline deadline(3, "");  // in case the abort itself hangs
    const std::scoped_lock lock(calling_);
    ncclCommAbort(comm_);
    std::_Exit(1);
  }

  std::shared_ptr<Communicator> bootstrap_;
  double timeout_seconds_;
  CUDAStream stream_;
  ncclComm_t comm_ = nullptr;
  std::mutex calling_;  // NCCL may not be aborted during another call
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::shared_ptr<Communicator> connect_nccl(std::shared_ptr<Communicator> bootstrap,
                                           double timeout_seconds) {
  return std::make_shared<NcclCommunicator>(std::move(bootstrap), timeout_seconds,
                                            c10::cuda::getStreamFromPool(/*isHighPriority=*/true));
}

std::string nccl_version() {
  int version = 0;
  ncclGetVersion(&version);
  return concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace conclave
