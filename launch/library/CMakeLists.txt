# Shared, so that its users need LibTorch and nothing else. It exports conclave.h alone.
add_library(library SHARED model.cpp moe.cpp session.cpp)
add_library(conclave::conclave ALIAS library)
set_target_properties(library PROPERTIES
  OUTPUT_NAME conclave EXPORT_NAME conclave SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(library PUBLIC cxx_std_20)
target_compile_options(library PRIVATE -O1)
target_link_libraries(library
  PUBLIC $<BUILD_INTERFACE:libtorch> $<INSTALL_INTERFACE:conclave::libtorch> PRIVATE launch)
target_link_options(library PRIVATE LINKER:--exclude-libs,ALL)
# conda's linker does not follow the library's own search path to what it depends on.
target_link_options(library INTERFACE
  LINKER:--allow-shlib-undefined LINKER:-rpath-link,${TORCH_INCLUDE_DIR}/../lib)
target_sources(library PUBLIC FILE_SET HEADERS FILES conclave/conclave.h)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(conclaveConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(conclaveConfig.cmake.in conclaveConfig.cmake @ONLY)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/conclave)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
install(TARGETS library EXPORT conclave FILE_SET HEADERS)
install(EXPORT conclave NAMESPACE conclave:: FILE targets.cmake DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/conclaveConfig.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/conclaveConfigVersion.cmake DESTINATION ${package_folder})
