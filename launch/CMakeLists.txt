# Compiled without LibTorch's include path, where pip's build keeps a copy of fmt that spdlog
# cannot use.
add_library(logging OBJECT job/log.cpp)
target_link_libraries(logging PRIVATE spdlog::spdlog)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} config/*.cpp)
add_library(configuration STATIC ${sources})
compile_by_folder(configuration)
# yaml-cpp's target has a namespace from version 0.8 on.
target_link_libraries(configuration PUBLIC core PRIVATE
  $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)

find_sources(sources "^(cli|config|library)/|^job/log\\.|^hub/(download|hash)")
add_library(launch STATIC ${sources})
compile_by_folder(launch)
target_precompile_headers(launch PRIVATE <ATen/core/Tensor.h> <filesystem> [["core/util/json.h"]])
target_link_libraries(launch PUBLIC configuration parallel PRIVATE logging
  $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)

find_package(CURL)
find_package(OpenSSL COMPONENTS Crypto)
if(CURL_FOUND AND OpenSSL_FOUND)
  target_sources(launch PRIVATE hub/download.cpp hub/hash.cpp)
  target_link_libraries(launch PRIVATE CURL::libcurl OpenSSL::Crypto)
else()
  message(STATUS "libcurl or OpenSSL was not found, so this build cannot download from the Hub")
  target_sources(launch PRIVATE hub/download_absent.cpp)
endif()

add_library(command_line OBJECT cli/completion.cpp cli/hints.cpp cli/main.cpp)
compile_by_folder(command_line)
target_compile_definitions(command_line PRIVATE CONCLAVE_VERSION="${PROJECT_VERSION}")
target_link_libraries(command_line PUBLIC launch PRIVATE CLI11::CLI11)
add_executable(conclave)
target_link_libraries(conclave PRIVATE command_line)
install(TARGETS conclave)

# The program finds these in ../share, both when it is installed and in the build folder.
function(ship source name)
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/${folder})
  file(CREATE_LINK ${source} ${PROJECT_BINARY_DIR}/share/${name} SYMBOLIC)
  cmake_path(SET target NORMALIZE ${CMAKE_INSTALL_BINDIR}/../share/${folder})
  cmake_path(GET name FILENAME name)
  if(IS_DIRECTORY ${source})
    install(DIRECTORY ${source}/ DESTINATION ${target}/${name})
  else()
    install(FILES ${source} DESTINATION ${target} RENAME ${name})
  endif()
endfunction()
ship(${PROJECT_SOURCE_DIR}/configs conclave/configs)
ship(${CMAKE_CURRENT_SOURCE_DIR}/cli/completions/conclave.bash bash-completion/completions/conclave)
ship(${CMAKE_CURRENT_SOURCE_DIR}/cli/completions/conclave.zsh zsh/site-functions/_conclave)
add_subdirectory(library)

# Parsing and bookkeeping gain little from full optimisation. With none at all, the linker would
# hand their slow copies of std::string and the like to the whole program.
target_compile_options(configuration PRIVATE -O1)
target_compile_options(launch PRIVATE -O1)
target_compile_options(command_line PRIVATE -O1)
