#include "tests/simulator/libraries/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>

#include "tests/simulator/gpu/graph.h"
#include "tests/simulator/gpu/machine.h"

namespace conclave::simulator {
namespace {

using at::Tensor;

void copy_on_device(void* target, const void* source, size_t bytes) {
  launch([=] {
    touch({source, static_cast<int64_t>(bytes), false}, *Stream::current(), "a copy");
    touch({target, static_cast<int64_t>(bytes), true}, *Stream::current(), "a copy");
    std::memcpy(on_host(target), on_host(source), bytes);
  });
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes == 0 ? nullptr : simulator::allocate(static_cast<int64_t>(bytes));
    TORCH_CHECK_WITH(OutOfMemoryError, block || bytes == 0, "cannot allocate ", bytes, " bytes");
    return {block, block, release, c10::cuda::getCurrentCUDAStream().device()};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    copy_on_device(target, source, bytes);
  }
} device_allocator;

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    Graph::forbid("pinned memory is allocated");
    auto* block = new char[bytes];
    const std::scoped_lock lock(mutex);
    blocks.insert(block);
    const auto free = [](void* data) {
      const std::scoped_lock lock(mutex);
      blocks.erase(data);
      delete[] static_cast<char*>(data);
    };
    return {block, block, free, at::kCPU};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  static inline std::mutex mutex;
  static inline std::set<const void*> blocks;
} pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  // With one thread, CPU kernels sum in the same order for any number of ranks.
  void init() const override { at::set_num_threads(1); }
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator;
  }

  at::Device getDeviceFromPtr(void* data) const override {
    if (!is_on_device(data)) violation("a device tensor is made from host memory");
    return c10::cuda::getCurrentCUDAStream().device();
  }
};

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                     std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(type));
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
             std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
             std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is LibTorch's
const Tensor& resize(const Tensor& self, at::IntArrayRef sizes,
                     std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() == sizes) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const c10::Storage& storage = self.storage();
  const size_t needed = (self.storage_offset() + self.numel()) * self.element_size();
  if (self.numel() == 0 || needed <= storage.nbytes()) return self;
  const c10::DeviceGuard guard(self.device());
  c10::DataPtr larger = device_allocator.allocate(needed);
  if (storage.nbytes() > 0) copy_on_device(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(needed);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// As on a GPU, a copy to or from the host synchronises, unless it is non-blocking and pinned.
Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0 || target.is_same(source)) return target;
  const std::optional to = target.is_cpu() ? std::nullopt : std::optional(Operand(target, true));
  const std::optional from = source.is_cpu() ? std::nullopt : std::optional(Operand(source, false));
  if (!to && non_blocking && is_pinned(target.storage().data()) && !Graph::capturing()) {
    // Until the stream gets to it, the host finds all bits set.
    std::memset(target.data_ptr(), 0xff, target.nbytes());
    Stream::current()->tick();
    from->use("a copy", Count::bytes);
    count(Count::launches);
    Stream::current()->enqueue([target, read = from->values] { target.copy_(read); });
    return target;
  }
  launch([=, written = to ? to->values : target, read = from ? from->values : source] {
    if (from) from->use("a copy", Count::bytes);
    if (to) to->use("a copy", Count::bytes);
    written.copy_(read);
  });
  if ((to && from) || (non_blocking && is_pinned((to ? source : target).storage().data())))
    return target;
  Stream::current()->synchronize(to ? "a copy from the host" : "a copy to the host");
  return target;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::register_privateuse1_backend("simulated");
  c10::SetAllocator(c10::kPrivateUse1, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
}

}  // namespace

// The storage is resizable, because an operation may resize its output. It then moves to host
// memory.
Operand::Operand(const Tensor& tensor, bool writes) : access{tensor.const_data_ptr(), 0, writes} {
  if (tensor.numel() > 0) {
    access.bytes = static_cast<int64_t>(
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size()));
  }
  c10::Storage storage({}, tensor.storage().nbytes(), {on_host(tensor.storage().data()), at::kCPU},
                       c10::GetDefaultCPUAllocator(), /*resizable=*/true);
  values = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU,
                                                    tensor.dtype());
  values.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
}

void Operand::use(std::string_view who, Count counted) const {
  touch(access, *Stream::current(), who);
  if (!Graph::capturing())
    count(counted, std::min(access.bytes, static_cast<int64_t>(values.nbytes())));
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(PinnedAllocator::mutex);
  return PinnedAllocator::blocks.contains(address);
}

}  // namespace conclave::simulator
