#include "core/kernels/device.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <nvtx3/nvToolsExt.h>

#include <iomanip>

#include "core/kernels/cuda/launch.h"
#include "core/kernels/gpu/column_major.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/trace.h"
#include "core/util/error.h"

namespace conclave {
namespace {

cudaDataType_t type_of(const Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

class CudaRunner final : public gpu::Runner {
 public:
  explicit CudaRunner(const cudaDeviceProp& properties) : major_(properties.major) {}

  void run(const warp::Kernel& kernel, int64_t warps) const override {
    C10_CUDA_CHECK(cuda::launch(kernel, warps, c10::cuda::getCurrentCUDAStream()));
  }

  // LibTorch's own way to add bf16 products into fp32 differs between its versions.
  void multiply(const Tensor& left, const Tensor& right, const Tensor& out,
                bool add) const override {
    const gpu::ColumnMajorProduct product(left, right, out);
    const auto form = [](const auto& operand) {
      return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    const float one = 1;
    const float kept = add ? 1 : 0;
    const auto as_int = [](int64_t value) { return static_cast<int>(value); };
    const cublasStatus_t status =
        cublasGemmEx(at::cuda::getCurrentCUDABlasHandle(), form(product.a), form(product.b),
                     as_int(product.m), as_int(product.n), as_int(product.k), &one, product.a.data,
                     type_of(right), as_int(product.a.leading), product.b.data, type_of(left),
                     as_int(product.b.leading), &kept, product.c.data, type_of(out),
                     as_int(product.c.leading), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS) {
      fail("cuBLAS could not multiply ", left.sizes(), " by ", right.sizes(), ": ",
           cublasGetStatusString(status));
    }
  }

  bool has_grouped_product() const override { return major_ == 9 || major_ == 10; }

 private:
  int major_;
};

class Gpu final : public Device {
 public:
  explicit Gpu(int index) : index_(static_cast<c10::DeviceIndex>(index)) {
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties_, index));
    if (properties_.major < 8) {
      reject("GPU ", index, " (", properties_.name,
             ") is older than SM80, the oldest that Conclave ",
             "supports. Set parallel.device to cpu");
    }
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(index_);
    // A graph cannot be captured on the default stream.
    c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(false, index_));
  }

  at::Device location() const override { return {at::kCUDA, index_}; }

  std::string description() const override {
    return concat(location(), ", ", properties_.name, ", SM", properties_.major, properties_.minor,
                  ", ", properties_.totalGlobalMem >> 30, " GiB");
  }

  std::string identity() const override {
    std::string text;
    for (const char byte : properties_.uuid.bytes) {
      text += concat(std::hex, std::setfill('0'), std::setw(2), byte & 0xff);
    }
    return text;
  }

  Kernels tuned_kernels() const override {
    return gpu::make_kernels("cuda", std::make_shared<CudaRunner>(properties_));
  }

  bool prefers_bf16() const override { return true; }

  void upload(const Tensor& host, const Tensor& target) const override {
    target.copy_(host.pin_memory(), /*non_blocking=*/true);
  }

  void synchronize() const override { c10::cuda::getCurrentCUDAStream().synchronize(); }

  std::function<void()> record(std::function<void()> work) const override {
    synchronize();
    c10::cuda::CUDACachingAllocator::emptyCache();  // a graph allocates from a pool of its own
    const auto graph = std::make_shared<at::cuda::CUDAGraph>();
    graph->capture_begin();
    work();
    graph->capture_end();
    return [graph] { graph->replay(); };
  }

  int64_t memory_bytes() const override { return static_cast<int64_t>(properties_.totalGlobalMem); }

  int64_t peak_bytes() const override {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(index_).allocated_bytes[0].peak;
  }

 private:
  c10::DeviceIndex index_;
  cudaDeviceProp properties_{};
};

}  // namespace

int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::unique_ptr<Device> open_gpu(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    reject("parallel.device is cuda, but there is no usable GPU (", cudaGetErrorString(status),
           "). Check the driver and CUDA_VISIBLE_DEVICES, or set parallel.device to cpu or auto");
  }
  return std::make_unique<Gpu>(index);
}

bool has_cuda() { return true; }

std::string cuda_version() {
  return concat(CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10);
}

void push_profiler_range(const char* name) { nvtxRangePushA(name); }
void pop_profiler_range() { nvtxRangePop(); }

}  // namespace conclave
