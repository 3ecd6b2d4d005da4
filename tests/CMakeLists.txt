find_package(GTest REQUIRED)

add_subdirectory(simulator)
if(CONCLAVE_CUDA AND CUTLASS_INCLUDE_DIR)
  add_subdirectory(emulator)
endif()

# Tests spend their time in the libraries, so they are built without optimisation.
add_compile_options(-O0)
set(CMAKE_POSITION_INDEPENDENT_CODE OFF) # or programs could not share a library's header
add_library(test_header OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
target_link_libraries(test_header PUBLIC configuration parallel_logic GTest::gmock GTest::gtest)
target_precompile_headers(test_header PRIVATE <ATen/ATen.h> <gmock/gmock.h> <filesystem>)

function(add_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC test_header)
  target_precompile_headers(${name} REUSE_FROM test_header)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS core/kernels/*.cpp)
add_test_objects(kernel_tests ${sources})
find_sources(sources
  "^(emulator|faults|fuzz|simulator|support)/|^core/kernels/[^/]*$|/(communicator|trainer)_test")
add_test_objects(other_unit_tests ${sources})
set_target_properties(other_unit_tests PROPERTIES UNITY_BUILD ${CONCLAVE_UNITY} UNITY_BUILD_BATCH_SIZE 12)
add_executable(unit_tests)
target_link_libraries(unit_tests PRIVATE kernel_tests other_unit_tests GTest::gtest_main)
add_test(NAME unit COMMAND unit_tests --gtest_brief=1 --gtest_filter=-*OnGpu*:Threads.*)
# These wait for an idle thread to take a task, which one that sleeps at once never does.
add_test(NAME threads COMMAND unit_tests --gtest_brief=1 --gtest_filter=Threads.*)
set_tests_properties(threads PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=active)

# For scripts/sanitize --quick: the code that reads input, built again under ASan and UBSan. The
# linker takes these objects in place of the libraries' own, and the rest of the code as it is.
add_executable(sanitized_readers EXCLUDE_FROM_ALL)
foreach(library core configuration)
  get_target_property(folder ${library} SOURCE_DIR)
  get_target_property(sources ${library} SOURCES)
  list(FILTER sources INCLUDE REGEX "^(chat|config|data|elements|formats|tokenizer|util)/")
  cmake_path(RELATIVE_PATH folder)
  list(TRANSFORM sources PREPEND ${folder}/)
  target_sources(sanitized_readers PRIVATE ${sources})
  target_include_directories(sanitized_readers SYSTEM PRIVATE
    $<TARGET_PROPERTY:${library},INCLUDE_DIRECTORIES>)
endforeach()
compile_by_folder(sanitized_readers)
target_compile_options(sanitized_readers PRIVATE ${sanitizers} -g1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
target_link_options(sanitized_readers PRIVATE ${sanitizers})
target_link_libraries(sanitized_readers PRIVATE other_unit_tests GTest::gtest_main)

add_test_objects(rank_tests parallel/comm/communicator_test.cpp parallel/train/trainer_test.cpp support/ranks.cpp)
target_link_libraries(rank_tests PUBLIC parallel)
add_executable(parallel_tests)
target_link_libraries(parallel_tests PRIVATE rank_tests)
foreach(ranks 2 3 4)
  add_test(NAME ${ranks}_ranks
    COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:parallel_tests> --gtest_brief=1)
endforeach()

add_test(NAME gpu_kernels COMMAND unit_tests --gtest_filter=*OnGpu*)
add_test(NAME gpu_2_ranks COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:parallel_tests> cuda)
set_tests_properties(gpu_kernels gpu_2_ranks PROPERTIES SKIP_REGULAR_EXPRESSION "there is no GPU")

# The same tests on the simulated GPU, and those of the simulator's own checks.
add_test_objects(simulator_tests simulator/checks_test.cpp simulator/device_test.cpp)
target_include_directories(simulator_tests SYSTEM BEFORE PRIVATE simulator/include)
add_simulated_program(simulated_unit_tests unit_tests simulated_nccl
  kernel_tests simulator_tests planted_kernels parallel GTest::gtest_main)
add_simulated_program(simulated_parallel_tests parallel_tests simulated_nccl rank_tests)
add_test(NAME simulated_sm90 COMMAND simulated_unit_tests --gtest_brief=1 --gtest_filter=*OnGpu*:*Simulat*:GpuCode.*)
add_test(NAME simulated_sm80 COMMAND simulated_unit_tests --gtest_brief=1 --gtest_filter=*OnGpu*)
# It is slow, so each rank count takes a share of these. scripts/gpu-check --simulated runs them all.
function(add_simulated_ranks ranks filter)
  add_test(NAME simulated_${ranks}_ranks COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks}
    $<TARGET_FILE:simulated_parallel_tests> cuda nccl --gtest_brief=1 --gtest_filter=${filter})
endfunction()
add_simulated_ranks(1 OneRank.*)
add_simulated_ranks(2 Clipping.*:*Reproducible:Copies.*EveryToken:*Overlap:*ValidationSequenceOnce)
add_simulated_ranks(4 Layouts.*RawGradients:*NoMicroBatch:*GoesToOneRank)
set_tests_properties(simulated_sm80 simulated_2_ranks PROPERTIES ENVIRONMENT CONCLAVE_SIMULATED_SM=80)

# Only scripts/test --full runs these. Other tests have three ranks, and simulate SM80.
set_tests_properties(3_ranks simulated_sm80 PROPERTIES LABELS full)

get_directory_property(all_tests TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT 900)

# The tests of the commands preload this, to make calls to the file system fail and to start faster.
add_library(fault_shim MODULE faults/server.cpp faults/shim.cpp)
add_executable(fork_client faults/client.cpp)
add_library(llama_flush MODULE faults/llama_flush.cpp)
add_dependencies(fault_shim fork_client llama_flush)
target_link_libraries(fault_shim PRIVATE ${CMAKE_DL_LIBS})
target_link_libraries(llama_flush PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(fault_shim llama_flush PROPERTIES POSITION_INDEPENDENT_CODE ON
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

# Only so that they are linted; scripts/fuzz and the tests of the package make the programs.
add_library(example OBJECT EXCLUDE_FROM_ALL ../docs/example/main.cpp)
target_link_libraries(example PRIVATE conclave::conclave)
add_library(fuzz_readers OBJECT fuzz/readers.cpp)
target_link_libraries(fuzz_readers PRIVATE core)
