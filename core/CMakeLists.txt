add_library(core STATIC
  data/corpus.cpp
  data/sequences.cpp
  data/token_file.cpp
  data/tokenizer.cpp
  formats/checkpoint.cpp
  formats/elements.cpp
  formats/safetensors.cpp
  kernels/cpu/attention.cpp
  kernels/cpu/buffer_pool.cpp
  kernels/cpu/device.cpp
  kernels/cpu/experts.cpp
  kernels/cpu/head.cpp
  kernels/cpu/instruction_sets.cpp
  kernels/cpu/kernels.cpp
  kernels/cpu/product.cpp
  kernels/cpu/threads.cpp
  kernels/comparison.cpp
  kernels/gpu/attention.cpp
  kernels/gpu/experts.cpp
  kernels/gpu/kernels.cpp
  kernels/reference/formulas.cpp
  kernels/reference/kernels.cpp
  kernels/warp/router_kernel.cpp
  model/attention_layer.cpp
  model/block.cpp
  model/catalogue.cpp
  model/moe_layer.cpp
  model/parameters.cpp
  model/sampler.cpp
  model/transformer.cpp
  optim/schedule.cpp
  util/files.cpp
  util/text.cpp)
use_tensors(core)
target_link_libraries(core PUBLIC nlohmann_json::nlohmann_json PRIVATE ZLIB::ZLIB)

# The inner loops, once per instruction set. The program chooses among them when it starts.
function(add_instruction_set name)
  add_library(simd_${name} OBJECT kernels/cpu/simd/routines.cpp)
  target_compile_definitions(simd_${name} PRIVATE CONCLAVE_ISA=${name} CONCLAVE_ISA_NAME="${name}")
  target_compile_options(simd_${name} PRIVATE
    -O3 -ffp-contract=fast -fno-math-errno -fopenmp-simd ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
endif()

if(CONCLAVE_CUDA)
  add_library(cuda_kernels OBJECT kernels/cuda/launch.cu)
  target_sources(core PRIVATE kernels/cuda/device.cpp $<TARGET_OBJECTS:cuda_kernels>)
  target_link_libraries(core PUBLIC CUDA::cudart PRIVATE CUDA::cublas CUDA::nvtx3)
else()
  target_sources(core PRIVATE kernels/cuda/absent.cpp)
endif()
