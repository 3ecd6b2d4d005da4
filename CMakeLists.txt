cmake_minimum_required(VERSION 3.25)
project(conclave VERSION 0.1.0 LANGUAGES CXX)

option(CONCLAVE_CUDA "Build the CUDA kernels and the NCCL back end" OFF)
option(CONCLAVE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(CONCLAVE_SANITIZE "Build with ASan and UBSan, and little optimisation" OFF)
option(CONCLAVE_UNITY "Compile each folder's sources as one, which makes a full build faster" ON)
option(CONCLAVE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${CONCLAVE_WERROR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The inner loops ask for -O3 themselves; elsewhere it only costs compile time.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi>")
# Text is handled alike on every processor: on Arm, char would otherwise be unsigned.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fsigned-char>)
endif()

set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
if(CONCLAVE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -g1 -D_GLIBCXX_ASSERTIONS")
  add_compile_options(${sanitizers})
  add_link_options(${sanitizers})
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(ZLIB REQUIRED)

# An installed program finds its libraries where they were linked from. CMake alone would leave out
# those that are inside the checkout, as the scripts' environments are.
macro(load_from_folder_of library)
  get_filename_component(folder ${library} DIRECTORY)
  set(CMAKE_INSTALL_RPATH ${CMAKE_INSTALL_RPATH} ${folder} PARENT_SCOPE)
endmacro()

# LibTorch is found by its files, in a conda prefix, a LibTorch archive or pip's torch folder.
# Its own CMake package would also rewrite the compiler flags and look for a GPU.
function(find_torch_library variable name)
  find_library(${variable} ${name} HINTS ${TORCH_INCLUDE_DIR}/../lib REQUIRED)
  target_link_libraries(libtorch INTERFACE ${${variable}})
  load_from_folder_of(${${variable}})
endfunction()

add_library(libtorch INTERFACE)
find_path(TORCH_INCLUDE_DIR ATen/core/Tensor.h REQUIRED)
target_include_directories(libtorch SYSTEM INTERFACE
  ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
find_torch_library(TORCH_CPU_LIBRARY torch_cpu)
find_torch_library(TORCH_C10_LIBRARY c10)

if(CONCLAVE_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to compile for; later ones use PTX")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # which Debian 12's CMake does not know
  set(CMAKE_CUDA_RUNTIME_LIBRARY None) # LibTorch's is linked below
  find_torch_library(TORCH_CUDA_LIBRARY torch_cuda)
  find_torch_library(TORCH_C10_CUDA_LIBRARY c10_cuda)

  # NVIDIA's libraries must be the copies that LibTorch loads, and the toolkit may have only nvcc.
  # pip installs them beside torch, with their headers, under their versioned names only.
  string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})
  set(pip_nvidia ${TORCH_INCLUDE_DIR}/../../nvidia)
  function(find_nvidia_library name version header)
    set(folders ${pip_nvidia}/cu${cuda_major} ${pip_nvidia}/${name} ${TORCH_INCLUDE_DIR}/..)
    find_path(${name}_INCLUDE_DIR ${header} PATH_SUFFIXES include
      HINTS ${folders} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} REQUIRED)
    find_library(${name}_LIBRARY NAMES lib${name}.so.${version} PATH_SUFFIXES lib
      HINTS ${folders} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
    add_library(nvidia_${name} INTERFACE)
    target_include_directories(nvidia_${name} SYSTEM INTERFACE
      ${${name}_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
    target_link_libraries(nvidia_${name} INTERFACE ${${name}_LIBRARY})
    load_from_folder_of(${${name}_LIBRARY})
  endfunction()
  find_nvidia_library(cudart ${cuda_major} cuda_runtime_api.h)
  find_nvidia_library(cublas ${cuda_major} cublas_v2.h)
  find_nvidia_library(cublasLt ${cuda_major} cublasLt.h)
  find_nvidia_library(nccl 2 nccl.h)
endif()

# One precompiled header, shared by the optimised targets that use tensors.
file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(precompiled OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
target_link_libraries(precompiled PUBLIC libtorch OpenMP::OpenMP_CXX)
target_precompile_headers(precompiled PRIVATE <ATen/core/Tensor.h> <filesystem> <map>)

function(use_tensors target)
  target_link_libraries(${target} PUBLIC libtorch OpenMP::OpenMP_CXX)
  target_precompile_headers(${target} REUSE_FROM precompiled)
endfunction()

# A folder's sources need much the same headers and templates, which take most of a compiler's time.
# So they are compiled as one, and a name that is private to a file must be unique in its folder.
# Sources that the simulator replaces at link time are added to their target after this call.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${CONCLAVE_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}_" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Sets `variable` to the sources in this folder and below it whose paths do not match `others`.
function(find_sources variable others)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  list(FILTER found EXCLUDE REGEX "${others}")
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

add_subdirectory(core)
add_subdirectory(parallel)
add_subdirectory(launch)
if(CONCLAVE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES README.md TYPE DOC)
if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  include(CPack)
endif()
