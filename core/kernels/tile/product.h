#pragma once

#include <variant>

#include "core/kernels/tile/experts.h"
#include "core/kernels/tile/gradients.h"
#include "core/kernels/tile/head.h"
#include "core/kernels/tile/loading.h"

namespace conclave::tile {

// A variant of all tiled products. Nothing that this header includes needs LibTorch or CUDA.
using Product =
    std::variant<Up, Down, DownBackward, UpBackward, WeightGradient, TransposedGradient, Odds,
                 Decoding<Up>, Decoding<Down>, Decoding<DownBackward>, Decoding<UpBackward>>;

}  // namespace conclave::tile
