#pragma once

// Loads and lists NVIDIA's shared libraries. Nothing here needs a GPU.

#include <map>
#include <string>

namespace conclave::cuda {

// Loads NVRTC and its built-ins library, or throws. cuDNN compiles its attention kernels with
// NVRTC, which opens the built-ins by name, and the dynamic loader searches pip's folder for
// neither.
void load_nvrtc();

// Throws if NVRTC cannot compile an empty kernel.
void try_nvrtc();

// The path of each loaded NVIDIA library, keyed by a name such as "cublas".
std::map<std::string, std::string> loaded_libraries();

}  // namespace conclave::cuda
