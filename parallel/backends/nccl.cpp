// The NCCL back end. All communicators of a process share one stream, separate from the compute
// stream. Every rank starts its collectives in the same order, and that stream runs them in that
// order, so they cannot deadlock.

#include "parallel/backends/nccl.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <cstdio>
#include <cstring>

#include "core/kernels/support/fallback.h"
#include "core/kernels/support/trace.h"
#include "core/util/error.h"
#include "parallel/backends/deadline.h"
#include "parallel/backends/watchdog.h"

namespace conclave {
namespace {

using c10::cuda::CUDAStream;
using Lock = std::unique_lock<std::mutex>;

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

// A CUDA event, recorded on the stream at construction.
class Event {
 public:
  explicit Event(const CUDAStream& stream) {
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    event_ = {event, cudaEventDestroy};
    C10_CUDA_CHECK(cudaEventRecord(event, stream));
  }

  // Makes `stream` wait for this event. The host does not wait.
  [[nodiscard]] cudaError_t make_stream_wait(const CUDAStream& stream) const {
    return cudaStreamWaitEvent(stream, event_.get());
  }

  // Makes the host wait for this event, and for no later work.
  void synchronize() const { C10_CUDA_CHECK(cudaEventSynchronize(event_.get())); }

  [[nodiscard]] bool has_passed() const {
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status != cudaErrorNotReady) C10_CUDA_CHECK(status);
    return status == cudaSuccess;
  }

 private:
  std::shared_ptr<CUevent_st> event_;
};

// A queued collective. It keeps its tensors alive until the compute stream has been made to wait
// for it. The allocator reuses memory in that stream's order, so they cannot be overwritten early.
class Queued final : public Work {
 public:
  Queued(Event end, const CUDAStream& computing, std::vector<Tensor> tensors)
      : end_(std::move(end)), computing_(computing), tensors_(std::move(tensors)) {}

  ~Queued() override {
    if (!tensors_.empty()) std::ignore = end_.make_stream_wait(computing_);
  }

  void wait() override {
    C10_CUDA_CHECK(end_.make_stream_wait(computing_));
    tensors_.clear();
  }

 private:
  Event end_;
  CUDAStream computing_;
  std::vector<Tensor> tensors_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<Communicator> bootstrap, double timeout_seconds, int most_sms,
                   const CUDAStream& stream)
      : bootstrap_(std::move(bootstrap)),
        timeout_seconds_(timeout_seconds),
        most_sms_(most_sms),
        stream_(stream) {
    connect();
    watchdog_.emplace(
        timeout_seconds,
        [this](const std::string& name) { return bootstrap_->explain_stall(name); },
        [this](const std::string& message) { exit_with_error(message); });
  }

  // Finalizing waits for the other ranks, so it is skipped while an exception is unwinding.
  ~NcclCommunicator() override {
    if (std::uncaught_exceptions() > 0) return;
    try {
      stream_.synchronize();
      watchdog_.reset();
      const Lock calling(calling_);
      wait_for_call(ncclCommFinalize(comm_), "closing NCCL", calling);
      check(ncclCommDestroy(comm_), "closing NCCL");
    } catch (const std::exception& error) {
      exit_with_error(error.what());
    }
  }

  std::string backend() const override { return "nccl"; }
  int rank() const override { return bootstrap_->rank(); }
  int size() const override { return bootstrap_->size(); }

  std::shared_ptr<Communicator> split(int colour, int key) override {
    std::shared_ptr<Communicator> part = bootstrap_->split(colour, key);
    if (part->size() == 1) return part;
    return std::make_shared<NcclCommunicator>(std::move(part), timeout_seconds_, most_sms_,
                                              stream_);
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
    return queue("all-gather", {flat}, [&] { return gather(flat); });
  }

  // The copy to pinned memory follows on the collectives' stream, so the compute stream runs on.
  std::function<Tensor()> all_gather_to_host(const Tensor& flat) override {
    const c10::cuda::CUDAGuard on_device(stream_.device_index());
    const Tensor host = at::empty(flat.sizes(), at::dtype(flat.dtype()).pinned_memory(true));
    const CUDAStream computing = c10::cuda::getCurrentCUDAStream();
    std::ignore = enqueue("all-gather", [&] { return gather(flat); });
    const c10::cuda::CUDAStreamGuard aside(stream_);
    host.copy_(flat, /*non_blocking=*/true);
    const Event copied(stream_);
    return [host, copied, keeper = std::make_shared<Queued>(copied, computing, std::vector{flat})] {
      const TraceRange range(Phase::waiting);
      copied.synchronize();  // if the collective stalls, the watchdog ends the process
      return Tensor(host);
    };
  }

  Pending all_to_all(const std::vector<AllToAll>& exchanges) override {
    std::vector<Tensor> tensors;
    for (const AllToAll& one : exchanges) tensors.insert(tensors.end(), {one.sent, one.received});
    return queue("all-to-all", std::move(tensors), [&] { return exchange(exchanges); });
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

  [[nodiscard]] ncclResult_t gather(const Tensor& flat) const {
    const Tensor own = own_part(flat);
    return ncclAllGather(own.data_ptr(), flat.data_ptr(), own.nbytes(), ncclUint8, comm_, stream_);
  }

  // All sends and receives are one NCCL group, and so one launch. Those between two ranks are
  // matched in order.
  [[nodiscard]] ncclResult_t exchange(const std::vector<AllToAll>& exchanges) const {
    std::vector<Tensor> outgoing;  // by tensor, then by rank
    std::vector<Tensor> incoming;
    for (const auto& [sent, sent_rows, received, received_rows] : exchanges) {
      std::ranges::move(sent.split_with_sizes({sent_rows.data(), sent_rows.size()}),
                        std::back_inserter(outgoing));
      std::ranges::move(received.split_with_sizes({received_rows.data(), received_rows.size()}),
                        std::back_inserter(incoming));
    }
    check(ncclGroupStart(), "all-to-all");
    // These results are not checked: ncclGroupEnd must always run, and it reports the first error.
    for (int i = 0; i < std::ssize(outgoing); ++i) {
      if (const Tensor& rows = outgoing[i]; rows.numel() > 0) {
        ncclSend(rows.data_ptr(), rows.nbytes(), ncclUint8, i % size(), comm_, stream_);
      }
      if (const Tensor& rows = incoming[i]; rows.numel() > 0) {
        ncclRecv(rows.data_ptr(), rows.nbytes(), ncclUint8, i % size(), comm_, stream_);
      }
    }
    return ncclGroupEnd();
  }

  // NCCL sets up transports on first use, so this also runs a tiny all-reduce and all-to-all.
  void connect() {
    const Lock calling(calling_);
    const auto complete = [&](const std::function<ncclResult_t()>& call) {
      std::optional<Event> end;
      on_every_rank([&, called = false]() mutable {
        if (!std::exchange(called, true)) check(call(), "connecting with NCCL");
        if (comm_ && is_busy("connecting with NCCL", calling)) return false;
        if (!end) end.emplace(stream_);
        return end->has_passed();
      });
    };
    ncclUniqueId id{};
    complete([&] { return rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess; });
    std::ranges::copy(broadcast_text(*bootstrap_, {id.internal, sizeof id.internal}), id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // a blocking call could hang for ever on a lost rank
    if (most_sms_ > 0) {
      config.maxCTAs = most_sms_;
      // From SM90 on, blocks would start in fours, which need free multiprocessors side by side.
      config.cgaClusterSize = 1;
    }
    complete([&] { return ncclCommInitRankConfig(&comm_, size(), id, rank(), &config); });

    const Tensor values = at::zeros({2, size()}, at::device(stream_.device()).dtype(at::kFloat));
    const CUDAStream computing = c10::cuda::getCurrentCUDAStream(stream_.device_index());
    C10_CUDA_CHECK(Event(computing).make_stream_wait(stream_));
    const std::shared_ptr<void> release(
        nullptr, [&](void*) { std::ignore = Event(stream_).make_stream_wait(computing); });
    const std::vector<int64_t> one_each(size(), 1);
    complete([&] {
      return ncclAllReduce(values.data_ptr(), values.data_ptr(), 1, ncclFloat32, ncclSum, comm_,
                           stream_);
    });
    complete([&] { return exchange({{values[0], one_each, values[1], one_each}}); });
  }

  // Polls until `is_done` is true on all ranks. If it throws or times out on any rank, all ranks
  // abort NCCL and throw NcclUnavailable. They agree through `bootstrap_`, which names a lost rank.
  void on_every_rank(const std::function<bool()>& is_done) {
    std::string error;
    for (const Stopwatch waiting;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      bool done = false;
      try {
        done = is_done();
        if (!done && waiting.seconds() > timeout_seconds_) {
          fail("connecting with NCCL took longer than parallel.timeout_seconds");
        }
      } catch (const std::exception& failure) {
        error = concat("on rank ", rank(), ", ", first_line(failure));
      }
      if (!on_any_rank(*bootstrap_, !done)) return;
      if (on_any_rank(*bootstrap_, !error.empty())) break;
    }
    error = std::ranges::max(gather_texts(*bootstrap_, error), {}, &std::string::size);
    const Deadline deadline(timeout_seconds_, concat("error: ", error, "\n"));
    if (comm_) ncclCommAbort(comm_);
    throw NcclUnavailable(error);
  }

  // Whether the last NCCL call is still in progress. Throws if NCCL reports an asynchronous error.
  [[nodiscard]] bool is_busy(const char* action, const Lock& /*calling*/) const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state), action);
    check(state, action);
    return state == ncclInProgress;
  }

  // Waits until an NCCL call has completed on the host. A call on a non-blocking communicator may
  // return before its work is queued on the stream.
  void wait_for_call(ncclResult_t result, const char* action, const Lock& calling) const {
    check(result, action);
    for (const Stopwatch waiting; is_busy(action, calling); std::this_thread::yield()) {
      if (waiting.seconds() > timeout_seconds_) fail(bootstrap_->explain_stall(action));
    }
  }

  Pending queue(const char* name, std::vector<Tensor> tensors,
                const std::function<ncclResult_t()>& call) {
    const c10::cuda::CUDAGuard on_device(stream_.device_index());
    return std::make_unique<Queued>(enqueue(name, call), c10::cuda::getCurrentCUDAStream(),
                                    std::move(tensors));
  }

  // Queues a collective after the compute stream's work so far, and returns the event of its end.
  Event enqueue(const char* name, const std::function<ncclResult_t()>& call) {
    C10_CUDA_CHECK(Event(c10::cuda::getCurrentCUDAStream()).make_stream_wait(stream_));
    const Event start(stream_);
    try {
      const Lock calling(calling_);
      wait_for_call(call(), name, calling);
    } catch (const std::exception& error) {
      exit_with_error(first_line(error));  // unwinding would free tensors that NCCL may be using
    }
    Event end(stream_);
    watchdog_->watch(name, [this, name, start, end] {
      c10::cuda::set_device(stream_.device_index());  // or this thread would open GPU 0
      // If the lock is taken, its holder is already polling NCCL for errors.
      if (const Lock calling(calling_, std::try_to_lock); calling)
        std::ignore = is_busy(name, calling);
      if (end.has_passed()) return Watchdog::State::finished;
      return start.has_passed() ? Watchdog::State::running : Watchdog::State::queued;
    });
    return end;
  }

  // Prints the error and exits the process, because the main thread may be blocked on the GPU. The
  // launcher then ends the other ranks.
  [[noreturn]] void exit_with_error(const std::string& message) {
    std::fputs(concat("error: ", message, "\n").c_str(), stderr);
    std::this_thread::sleep_for(std::chrono::seconds(abort_delay_seconds));
    const Deadline deadline(3, "");  // in case the abort itself hangs
    const Lock calling(calling_);
    ncclCommAbort(comm_);
    std::_Exit(1);
  }

  std::shared_ptr<Communicator> bootstrap_;
  double timeout_seconds_;
  int most_sms_;
  CUDAStream stream_;
  ncclComm_t comm_ = nullptr;
  // Held for every call on `comm_`. Even ncclCommGetAsyncError frees the last call's state, and
  // NCCL does that without a lock.
  std::mutex calling_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::shared_ptr<Communicator> connect_nccl(std::shared_ptr<Communicator> bootstrap,
                                           double timeout_seconds, int most_sms) {
  return std::make_shared<NcclCommunicator>(std::move(bootstrap), timeout_seconds, most_sms,
                                            c10::cuda::getStreamFromPool(/*isHighPriority=*/true));
}

std::string nccl_version() {
  int version = 0;
  ncclGetVersion(&version);
  return concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace conclave
