find_sources(sources "^kernels/(cpu/simd|cuda)/|/arrow_(json|module)")
add_library(core STATIC ${sources})
compile_by_folder(core)
use_tensors(core)
target_link_libraries(core PUBLIC nlohmann_json::nlohmann_json PRIVATE ZLIB::ZLIB)

# Not every distribution ships CMake packages for these.
function(use_library name header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${name}_LIBRARY ${name} REQUIRED)
  target_include_directories(core SYSTEM PRIVATE ${${name}_INCLUDE_DIR})
  target_link_libraries(core PRIVATE ${${name}_LIBRARY})
endfunction()
use_library(pcre2-8 pcre2.h)
use_library(utf8proc utf8proc.h)
use_library(zstd zstd.h)

# Tables are read by a module, which programs load from ../lib/conclave when they first need it.
# Arrow is found by its files and given to that module alone, so that the other headers and
# libraries in its prefix cannot shadow those that LibTorch uses.
find_path(ARROW_INCLUDE_DIR parquet/arrow/reader.h HINTS ${ARROW_PREFIX}/include)
find_library(ARROW_LIBRARY arrow HINTS ${ARROW_PREFIX}/lib)
find_library(PARQUET_LIBRARY parquet HINTS ${ARROW_PREFIX}/lib)
target_link_libraries(core PRIVATE ${CMAKE_DL_LIBS})
if(ARROW_INCLUDE_DIR AND ARROW_LIBRARY AND PARQUET_LIBRARY)
  add_library(arrow_module MODULE data/text/arrow_json.cpp data/text/arrow_module.cpp)
  target_include_directories(arrow_module SYSTEM PRIVATE ${ARROW_INCLUDE_DIR})
  target_link_libraries(arrow_module PRIVATE ${PARQUET_LIBRARY} ${ARROW_LIBRARY})
  set_target_properties(arrow_module PROPERTIES PREFIX "" OUTPUT_NAME parquet
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/conclave)
  add_dependencies(core arrow_module)
  cmake_path(SET module_folder NORMALIZE ${CMAKE_INSTALL_BINDIR}/../lib/conclave)
  install(TARGETS arrow_module DESTINATION ${module_folder})
else()
  message(STATUS "Apache Arrow was not found, so this build cannot read Parquet, Arrow or CSV")
endif()

# The program carries the modelling file that it writes beside an export.
file(READ formats/families/modeling_conclave.py modelling_file)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS formats/families/modeling_conclave.py)
file(CONFIGURE OUTPUT modelling_file.cpp @ONLY CONTENT
  "namespace conclave { extern const char* const modelling_file = R\"py(@modelling_file@)py\"; }")
target_sources(core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/modelling_file.cpp)

# The inner loops, once per instruction set. The program chooses among them when it starts.
function(add_instruction_set name)
  file(GLOB sources CONFIGURE_DEPENDS kernels/cpu/simd/*.cpp)
  add_library(simd_${name} OBJECT ${sources})
  target_compile_definitions(simd_${name} PRIVATE CONCLAVE_ISA=${name} CONCLAVE_ISA_NAME="${name}")
  target_compile_options(simd_${name} PRIVATE
    $<IF:$<BOOL:${CONCLAVE_SANITIZE}>,-O1,-O3> -ffp-contract=fast -fno-math-errno -fopenmp-simd ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # GCC's early scheduling would load all of a tile's factors at once, and run out of registers.
  set(neon -DCONCLAVE_NEON -fno-schedule-insns)
  add_instruction_set(neon ${neon})
  add_instruction_set(neon_bf16 ${neon} -DCONCLAVE_NEON_BF16 -march=armv8.2-a+bf16)
endif()

# The tiled products are built for fixed architectures: wgmma exists only in 90a. SM86 and SM89 run
# the code for SM80, and GPUs after SM90 compile its PTX.
function(add_tiles name architectures)
  add_library(tiles_${name} OBJECT kernels/cuda/tiles_${name}.cu)
  set_target_properties(tiles_${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(tiles_${name} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  target_compile_options(tiles_${name} PRIVATE -Xptxas=--warn-on-spills --expt-relaxed-constexpr ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:tiles_${name}>)
endfunction()

if(CONCLAVE_CUDA)
  find_path(CUTLASS_INCLUDE_DIR cutlass/pipeline/pipeline.hpp)
  if(CUTLASS_INCLUDE_DIR)
    add_tiles(sm80 80)
    add_tiles(sm90 OFF -gencode=arch=compute_90a,code=sm_90a) # Debian 12's CMake does not know 90a
  else()
    message(WARNING "CUTLASS was not found, so the GPU will use only library products, which are slower")
    target_sources(core PRIVATE kernels/cuda/tiles_absent.cpp)
  endif()
  add_library(cuda_kernels OBJECT kernels/cuda/launch.cu)
  target_compile_options(cuda_kernels PRIVATE -Xptxas=--warn-on-spills)
  target_sources(core PRIVATE kernels/cuda/device.cpp kernels/cuda/libraries.cpp
    kernels/cuda/profiler.cpp $<TARGET_OBJECTS:cuda_kernels>)
  target_link_libraries(core PUBLIC nvidia_cudart PRIVATE nvidia_cublas ${CMAKE_DL_LIBS})
  # Nothing here calls cuBLASLt, but this way the loader looks for it where it looks for cuBLAS.
  target_link_libraries(core PRIVATE -Wl,--push-state,--no-as-needed ${cublasLt_LIBRARY} -Wl,--pop-state)
else()
  target_sources(core PRIVATE kernels/cuda/absent.cpp)
endif()
