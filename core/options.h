#pragma once

#include <cstdint>

namespace conclave {

enum class Positions : std::uint8_t { learned, rope };
enum class Activation : std::uint8_t { gelu, relu, swiglu };
enum class Precision : std::uint8_t { automatic, fp32, bf16 };
enum class KernelChoice : std::uint8_t { tuned, reference };
enum class GpuKernels : std::uint8_t { automatic, cutlass, library };
enum class LrSchedule : std::uint8_t { cosine, wsd, constant };
enum class DeviceChoice : std::uint8_t { automatic, cpu, cuda };
enum class Backend : std::uint8_t { automatic, mpi, nccl };

}  // namespace conclave
