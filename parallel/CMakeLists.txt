add_library(parallel STATIC
  all_to_all_dispatcher.cpp
  backends/mpi.cpp
  checkpoint_writer.cpp
  communicator.cpp
  host.cpp
  layout.cpp
  sharded_model.cpp
  sharded_optimizer.cpp
  trainer.cpp)
use_tensors(parallel)
target_link_libraries(parallel PUBLIC core PRIVATE MPI::MPI_CXX)

target_sources(parallel PRIVATE backends/nccl_absent.cpp)
