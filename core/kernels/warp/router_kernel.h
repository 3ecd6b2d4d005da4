#pragma once

#include <functional>
#include <variant>

#include "core/kernels/ops/router.h"
#include "core/kernels/warp/router_backward.h"
#include "core/kernels/warp/router_forward.h"

namespace conclave::warp {

using RouterStage = std::variant<RouterForward, RouterLosses, RouterBackward>;

// The router of both the CPU and the GPU. run(stage, warps) calls the stage for each warp index.
std::shared_ptr<const RouterKernel> make_router(
    std::function<void(const RouterStage&, int64_t)> run, int64_t tokens_per_warp);

}  // namespace conclave::warp
