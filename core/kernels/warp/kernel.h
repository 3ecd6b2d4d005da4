#pragma once

#include <variant>

#include "core/kernels/warp/adamw.h"
#include "core/kernels/warp/cross_entropy.h"
#include "core/kernels/warp/experts.h"
#include "core/kernels/warp/heads.h"
#include "core/kernels/warp/norm.h"
#include "core/kernels/warp/router_backward.h"
#include "core/kernels/warp/router_forward.h"
#include "core/kernels/warp/rows.h"

namespace conclave::warp {

// A variant of all warp kernels. Nothing that this header includes needs LibTorch or CUDA.
using Kernel = std::variant<RouterForward, RouterLosses, RouterBackward, GatherSum, ScatterAdd,
                            NormForward, NormBackward, GammaGradient, HeadsForward, HeadsBackward,
                            SortCount, PackGroups, SortPlace, Activate, ActivateBackward, AddGroups,
                            CrossEntropy, SquaredNorm, AdamWUpdate>;

}  // namespace conclave::warp
