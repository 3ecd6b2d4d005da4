#pragma once

#include <c10/core/Device.h>

namespace c10::cuda::CUDACachingAllocator::inline simulated {

struct DeviceStats {
  struct {
    int64_t peak;
  } allocated_bytes[1];
};

DeviceStats getDeviceStats(DeviceIndex index);
void emptyCache();

// A simulated graph always frees its own memory.
inline void endAllocateToPool(DeviceIndex /*index*/, int /*pool*/) {}
inline void releasePool(DeviceIndex /*index*/, int /*pool*/) {}

}  // namespace c10::cuda::CUDACachingAllocator::inline simulated
