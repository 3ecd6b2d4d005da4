#pragma once

#include <cstdint>

#include "core/util/portable.h"

namespace conclave {

enum class Positions : std::uint8_t { learned, rope, none };
enum class RopeScaling : std::uint8_t { none, linear, llama3, yarn };
enum class NormScope : std::uint8_t { head, width };
enum class Activation : std::uint8_t { gelu, relu, swiglu, clamped_swiglu, relu_squared, geglu };
enum class RowUse : std::uint8_t { conversations, pairs, prompts };
enum class Divergence : std::uint8_t { reverse, forward };
enum class LoraTarget : std::uint8_t { none, attention, experts };
enum class BaseFormat : std::uint8_t { automatic, bf16, q8_0, q4_k, mxfp4 };
enum class Precision : std::uint8_t { automatic, fp32, bf16 };
enum class OptimizerName : std::uint8_t { adamw };  // a place in core/optim/optimizer.cpp's list
enum class StatePrecision : std::uint8_t { fp32, bf16 };
enum class KernelChoice : std::uint8_t { tuned, reference };
enum class GpuKernels : std::uint8_t { automatic, cutlass, library };
enum class LrSchedule : std::uint8_t { cosine, wsd, constant };
enum class DeviceChoice : std::uint8_t { automatic, cpu, cuda };
enum class Backend : std::uint8_t { automatic, mpi, nccl };

// Whether the first projection has two halves: the curve's input, and a factor on its result.
CONCLAVE_PORTABLE constexpr bool is_gated(Activation activation) {
  return activation == Activation::swiglu || activation == Activation::clamped_swiglu ||
         activation == Activation::geglu;
}

// clamped_swiglu is g · sigmoid(sharpness · g) · (u + 1), with g at most the limit and u within it.
constexpr float swiglu_limit = 7;
constexpr float swiglu_sharpness = 1.702F;

// geglu has GELU's tanh form, which equals g · sigmoid(linear · g + cubic · g³), times u.
constexpr float geglu_linear = 1.5957691216F;
constexpr float geglu_cubic = 0.044715F * geglu_linear;

}  // namespace conclave
