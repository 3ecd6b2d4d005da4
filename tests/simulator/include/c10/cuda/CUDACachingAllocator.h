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

}  // namespace c10::cuda::CUDACachingAllocator::inline simulated
