#pragma once

#include <ATen/ops/tensor.h>

#include <functional>

#include "core/kernels/gpu_options.h"
#include "core/kernels/kernels.h"

namespace conclave {

namespace gpu {
class Runner;
}

// The processor that one rank computes on. Code outside kernels/ and backends/ sees only this.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual at::Device location() const = 0;
  [[nodiscard]] virtual std::string description() const = 0;
  // Tells two devices of one host apart, whichever of them each process can see.
  [[nodiscard]] virtual std::string identity() const = 0;
  [[nodiscard]] virtual Kernels tuned_kernels(const GpuOptions& options) const = 0;

  // On a CPU, their result for a token does not depend on which tokens are computed with it.
  [[nodiscard]] virtual Kernels reproducible_kernels(const GpuOptions& options) const {
    return tuned_kernels(options);
  }
  // These two are for trials of the fused products. The first names the GPU's model and driver.
  [[nodiscard]] virtual std::string model_and_driver() const { return ""; }
  // It is null unless this is a GPU, and the build has those products.
  [[nodiscard]] virtual std::shared_ptr<const gpu::Runner> cutlass_runner() const { return {}; }

  [[nodiscard]] virtual int multiprocessors() const { return 0; }
  [[nodiscard]] virtual bool prefers_bf16() const = 0;

  // Copies a host tensor into `target`, without waiting for work already queued.
  virtual void upload(const Tensor& host, const Tensor& target) const = 0;

  // Likewise, into a new tensor.
  template <class Element>
  [[nodiscard]] Tensor copy_of(const std::vector<Element>& values) const {
    const Tensor host = at::tensor(values, c10::CppTypeToScalarType<Element>::value);
    Tensor copy = host.new_empty(host.sizes(), host.options().device(location()));
    upload(host, copy);
    return copy;
  }
  // Waits for all queued work.
  virtual void synchronize() const = 0;

  // Returns a function that queues what `work` would, on the same memory: on a GPU, a CUDA graph.
  // `work` must have run once already, and must not wait for the device. If the graph cannot be
  // captured, this warns and returns `work`.
  [[nodiscard]] virtual std::function<void()> record(std::function<void()> work) const = 0;

  [[nodiscard]] virtual int64_t memory_bytes() const = 0;

  // The most that has been in use at once: by tensors on a GPU, and by the process on the CPU.
  [[nodiscard]] virtual int64_t peak_bytes() const = 0;

  [[nodiscard]] Kernels kernels(KernelChoice choice, const GpuOptions& options) const {
    return choice == KernelChoice::tuned ? tuned_kernels(options) : reference_kernels();
  }

  // This device's own choice. Once ranks have connected, use Runtime::compute_type, which they
  // share.
  [[nodiscard]] at::ScalarType compute_type(Precision precision) const {
    const bool bf16 =
        precision == Precision::automatic ? prefers_bf16() : precision == Precision::bf16;
    return bf16 ? at::kBFloat16 : at::kFloat;
  }
};

std::unique_ptr<Device> open_cpu();

// GPUs that this process can use: none in a build without CUDA.
int gpu_count();

// Makes the GPU current. Its work goes to whichever stream is the calling thread's current one.
// Without a GPU it is an InputError that says what to change.
std::unique_ptr<Device> open_gpu(int index);

bool has_cuda();
std::string cuda_version();

}  // namespace conclave
