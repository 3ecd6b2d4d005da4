#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

namespace c10::cuda::inline simulated {

struct CUDAGuard : DeviceGuard {
  explicit CUDAGuard(DeviceIndex index) : DeviceGuard({kPrivateUse1, index}) {}
};

using CUDAStreamGuard = StreamGuard;

}  // namespace c10::cuda::inline simulated
