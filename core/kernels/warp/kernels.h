#pragma once

#include "core/kernels/kernels.h"
#include "core/kernels/warp/runner.h"

namespace conclave::warp {

std::shared_ptr<const RouterKernel> make_router(std::shared_ptr<const Runner> runner);

}  // namespace conclave::warp
