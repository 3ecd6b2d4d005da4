cmake_minimum_required(VERSION 3.25)
project(conclave_example LANGUAGES CXX)

# With -DCONCLAVE_GIT=URL, Conclave is built from source. Otherwise an installed one is found.
if(CONCLAVE_GIT)
  include(FetchContent)
  FetchContent_Declare(conclave GIT_REPOSITORY ${CONCLAVE_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(conclave)
else()
  find_package(conclave 0.1 REQUIRED)
endif()

add_executable(example main.cpp)
target_link_libraries(example PRIVATE conclave::conclave)
