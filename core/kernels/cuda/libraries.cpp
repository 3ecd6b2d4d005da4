#include "core/kernels/cuda/libraries.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <link.h>
#include <nvrtc.h>

#include <filesystem>

#include "core/util/error.h"

namespace conclave::cuda {
namespace {

using Path = std::filesystem::path;

// Opens the library `name` from the folder of `neighbour`, or else from the loader's search path.
void* open_beside(const Path& neighbour, const std::string& name) {
  const Path beside = neighbour.parent_path() / name;
  void* library = dlopen(std::filesystem::exists(beside) ? beside.c_str() : name.c_str(), RTLD_NOW);
  if (!library) fail(dlerror());
  return library;
}

// NVRTC is not linked, so that the program starts without it.
void* nvrtc() {
  static void* const library =
      open_beside(loaded_libraries()["cublas"], concat("libnvrtc.so.", CUDART_VERSION / 1000));
  return library;
}

#define NVRTC(function) reinterpret_cast<decltype(&(function))>(dlsym(nvrtc(), #function))

}  // namespace

void load_nvrtc() {
  int major = 0;
  int minor = 0;
  NVRTC(nvrtcVersion)(&major, &minor);
  open_beside(loaded_libraries()["nvrtc"], concat("libnvrtc-builtins.so.", major, ".", minor));
}

void try_nvrtc() {
  load_nvrtc();
  nvrtcProgram program = nullptr;
  nvrtcResult result = NVRTC(nvrtcCreateProgram)(&program, "__global__ void empty() {}", "empty.cu",
                                                 0, nullptr, nullptr);
  if (result == NVRTC_SUCCESS) result = NVRTC(nvrtcCompileProgram)(program, 0, nullptr);
  NVRTC(nvrtcDestroyProgram)(&program);
  if (result != NVRTC_SUCCESS) fail(NVRTC(nvrtcGetErrorString)(result));
}

std::map<std::string, std::string> loaded_libraries() {
  std::map<std::string, std::string> found;
  const auto note = [](dl_phdr_info* object, size_t /*size*/, void* paths) {
    const Path path = object->dlpi_name;
    for (const char* name :
         {"cudart", "cublas", "cublasLt", "cudnn", "nvrtc", "nvrtc-builtins", "nccl"}) {
      if (!path.filename().string().starts_with(concat("lib", name, ".so"))) continue;
      (*static_cast<decltype(found)*>(paths))[name] = std::filesystem::weakly_canonical(path);
    }
    return 0;
  };
  dl_iterate_phdr(note, &found);
  return found;
}

}  // namespace conclave::cuda
