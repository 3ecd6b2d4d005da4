#pragma once

// The namespace `simulated` keeps these apart from the real ones in a CUDA build of LibTorch.

#include <c10/core/Stream.h>
#include <cuda_runtime_api.h>

#define C10_CUDA_CHECK(call) c10::cuda::check(call)

namespace c10::cuda::inline simulated {

void check(cudaError_t status);
void set_device(DeviceIndex index);

class CUDAStream {
 public:
  explicit CUDAStream(Stream stream) : stream_(stream) {}

  operator Stream() const { return stream_; }
  operator cudaStream_t() const;

  [[nodiscard]] StreamId id() const { return stream_.id(); }
  [[nodiscard]] Device device() const { return stream_.device(); }
  [[nodiscard]] DeviceIndex device_index() const { return stream_.device_index(); }
  void synchronize() const { stream_.synchronize(); }

 private:
  Stream stream_;
};

CUDAStream getCurrentCUDAStream(DeviceIndex index = -1);
CUDAStream getStreamFromPool(bool isHighPriority = false, DeviceIndex index = -1);

}  // namespace c10::cuda::inline simulated
