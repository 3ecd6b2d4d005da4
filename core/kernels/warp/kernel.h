#pragma once

#include <variant>

#include "core/kernels/warp/adamw.h"
#include "core/kernels/warp/copies.h"
#include "core/kernels/warp/decode.h"
#include "core/kernels/warp/expert_bias.h"
#include "core/kernels/warp/experts.h"
#include "core/kernels/warp/gate.h"
#include "core/kernels/warp/heads.h"
#include "core/kernels/warp/muon.h"
#include "core/kernels/warp/norm.h"
#include "core/kernels/warp/odds.h"
#include "core/kernels/warp/pages.h"
#include "core/kernels/warp/router_backward.h"
#include "core/kernels/warp/router_forward.h"
#include "core/kernels/warp/router_support.h"
#include "core/kernels/warp/rows.h"
#include "core/kernels/warp/scan_step.h"
#include "core/kernels/warp/scan_tokens.h"
#include "core/kernels/warp/send_plan.h"
#include "core/kernels/warp/sinks.h"
#include "core/kernels/warp/sort.h"

namespace conclave::warp {

// A variant of all warp kernels. Nothing that this header includes needs LibTorch or CUDA.
using Kernel = std::variant<
    RouterForward, RouterLosses, RouterBackward, SplitIntoBf16, AddToTotals, GatherSum, ScatterAdd,
    SendCount, SendPlace, DivideLoads, ChooseHoldings, NormForward, NormBackward, GammaGradient,
    HeadsForward, HeadsBackward, AddSinks, SinkGradient, SortCount, PackGroups, SortPlace, Activate,
    ActivateBackward, GateGradients, AddExpertBias, BiasToGateGradient, ExpertBiasSums, AddGroups,
    AddToGradient, CrossEntropy, TargetLogits, OddsLoss, ScaleRows, SquaredNorm, ExactSquaredNorm,
    AdamWUpdate, MuonAdvance, MuonApply, GateForward, GateBackward, DecodeRows, Convolve,
    ConvolveBackward, ConvolutionTerms, IntoChunks, IntoChunksBackward, GradientIntoChunks,
    ScanPairs, ScanInverse, ScanEnds, ScanStates, ScanOutputs, ScanStatesBackward,
    ScanPairsBackward, ScanKeysBackward, ScanScalarsBackward, GatedNorm, GatedNormBackward,
    StepStates, StepHistories, AppendToPages, AttendToPages, JoinSplits>;

}  // namespace conclave::warp
