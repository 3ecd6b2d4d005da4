#pragma once

// NVIDIA's libraries, as the dynamic loader found them. Nothing here needs a GPU.

#include <map>
#include <string>

namespace conclave::cuda {

// cuDNN compiles its attention kernels with NVRTC, which opens its library of built-ins by name.
// The loader does not look in pip's folder for either, so this loads both first. It may throw.
void load_nvrtc();

// Throws if NVRTC cannot compile an empty kernel.
void try_nvrtc();

// The path of each library that is loaded, by a name such as "cublas".
std::map<std::string, std::string> loaded_libraries();

}  // namespace conclave::cuda
