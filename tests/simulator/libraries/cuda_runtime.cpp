// The CUDA runtime, and LibTorch's wrappers of its devices, streams and graphs.

#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <cstring>

#include "core/kernels/cuda/libraries.h"
#include "core/util/error.h"
#include "tests/simulator/gpu/graph.h"
#include "tests/simulator/gpu/machine.h"

using namespace conclave::simulator;

namespace {

thread_local c10::DeviceIndex current_device = 0;

c10::Stream as_torch_stream(int64_t id, c10::DeviceIndex index) {
  return c10::Stream(c10::Stream::UNSAFE, {c10::kPrivateUse1, index < 0 ? current_device : index},
                     id);
}

// The interface through which LibTorch's guards and autograd engine use the simulated device.
struct DeviceGuards final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return c10::kPrivateUse1; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(visible_gpus().size());
  }

  [[nodiscard]] c10::Device getDevice() const override { return {type(), current_device}; }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    return {type(), std::exchange(current_device, device.index())};
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return as_torch_stream(Stream::current()->id(), device.index());
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return as_torch_stream(0, device.index());
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool is_urgent) const override {
    return c10::cuda::getStreamFromPool(is_urgent, device.index());
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    return as_torch_stream(std::exchange(Stream::current(), &Stream::with_id(stream.id()))->id(),
                           stream.device_index());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Stream::with_id(stream.id()).synchronize("synchronize");
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = Stream::with_id(stream.id()).record();
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) Stream::with_id(stream.id()).wait_for(*static_cast<Event*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuards);

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice) return "no kernel image for this simulated GPU";
  return "no such simulated GPU";
}

// A machine with other faults has another driver, so it does not inherit a kept verdict.
cudaError_t cudaDriverGetVersion(int* version) {
  const std::string faults = variable("CONCLAVE_SIMULATED_FAULTS");
  *version = CUDART_VERSION +
             (faults.empty() ? 0 : static_cast<int>(std::hash<std::string>()(faults) >> 34));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const std::vector<int> gpus = visible_gpus();
  if (device < 0 || device >= std::ssize(gpus)) return cudaErrorInvalidDevice;
  *properties = {"simulated GPU", {}, gpu_bytes, sm_version() / 10, sm_version() % 10,
                 multiprocessors};
  std::memcpy(properties->uuid.bytes, &gpus[device], sizeof(int));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new Event;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = stream->record();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Stream::has_passed(*event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Stream::synchronize(*event);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = static_cast<float>(1e3 * (end->seconds - start->seconds));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  stream->wait_for(*event);
  return cudaSuccess;
}

namespace c10::cuda::inline simulated {

void check(cudaError_t status) {
  TORCH_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
}

void set_device(DeviceIndex index) { current_device = index; }

CUDAStream::operator cudaStream_t() const { return &conclave::simulator::Stream::with_id(id()); }

CUDAStream getCurrentCUDAStream(DeviceIndex index) {
  return CUDAStream(as_torch_stream(conclave::simulator::Stream::current()->id(), index));
}

// Each priority has half of the pool, and hands its streams out in turn.
CUDAStream getStreamFromPool(bool is_urgent, DeviceIndex index) {
  constexpr int half = (stream_count - 1) / 2;
  static std::array<std::atomic<int>, 2> taken{};
  return CUDAStream(as_torch_stream(1 + (is_urgent ? half : 0) + taken[is_urgent]++ % half, index));
}

}  // namespace c10::cuda::inline simulated

namespace c10::cuda::CUDACachingAllocator::inline simulated {

DeviceStats getDeviceStats(DeviceIndex /*index*/) { return {{{peak_allocated_bytes()}}}; }
void emptyCache() { Graph::forbid("the allocator's cache is freed"); }

}  // namespace c10::cuda::CUDACachingAllocator::inline simulated

namespace at::cuda::inline simulated {

void CUDAGraph::capture_begin(int /*pool*/) { graph_ = std::make_shared<Graph>(); }
void CUDAGraph::replay() { graph_->replay(); }

void CUDAGraph::capture_end() {
  graph_->end_capture();
  TORCH_CHECK(!is_broken("graph_capture"), "simulated failure of graph capture");
}

}  // namespace at::cuda::inline simulated

// The simulator loads none of NVIDIA's libraries.
namespace conclave::cuda {

void load_nvrtc() {
  if (is_broken("nvrtc")) fail("simulated failure to open libnvrtc-builtins");
}

void try_nvrtc() { load_nvrtc(); }
std::map<std::string, std::string> loaded_libraries() { return {}; }

}  // namespace conclave::cuda
