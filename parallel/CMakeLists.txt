# What can be tested without ranks, apart so that the unit tests need not build the rest.
add_library(parallel_logic STATIC backends/watchdog.cpp layout.cpp placement.cpp)
target_link_libraries(parallel_logic PUBLIC core)

add_library(parallel STATIC
  all_to_all_dispatcher.cpp
  backends/launcher_guard.cpp
  backends/mpi.cpp
  backends/mpi_engine.cpp
  checkpoint_writer.cpp
  collective_check.cpp
  communicator.cpp
  expert_move.cpp
  footprint.cpp
  host.cpp
  mesh.cpp
  shard_comparison.cpp
  sharded_model.cpp
  sharded_optimizer.cpp
  step_time.cpp
  trainer.cpp)
use_tensors(parallel)
target_link_libraries(parallel PUBLIC parallel_logic PRIVATE MPI::MPI_CXX)

if(CONCLAVE_CUDA)
  target_sources(parallel PRIVATE backends/nccl.cpp)
  target_link_libraries(parallel PRIVATE nvidia_nccl)
else()
  target_sources(parallel PRIVATE backends/nccl_absent.cpp)
endif()
