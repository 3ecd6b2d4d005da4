# What can be tested without ranks, apart so that the unit tests need not build the rest.
file(GLOB logic CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} estimate/*.cpp)
list(APPEND logic
  backends/watchdog.cpp experts/copies.cpp experts/placement.cpp topology/layout.cpp
  train/gathering.cpp train/schedule.cpp)
add_library(parallel_logic STATIC ${logic})
compile_by_folder(parallel_logic)
target_link_libraries(parallel_logic PUBLIC core)

find_sources(sources "^backends/(mpi|nccl)")
list(REMOVE_ITEM sources ${logic})
add_library(parallel STATIC ${sources})
compile_by_folder(parallel)
target_sources(parallel PRIVATE backends/mpi.cpp backends/mpi_engine.cpp)
use_tensors(parallel)
target_link_libraries(parallel PUBLIC parallel_logic PRIVATE MPI::MPI_CXX)

if(CONCLAVE_CUDA)
  target_sources(parallel PRIVATE backends/nccl.cpp)
  target_link_libraries(parallel PRIVATE nvidia_nccl)
else()
  target_sources(parallel PRIVATE backends/nccl_absent.cpp)
endif()
