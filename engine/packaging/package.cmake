# What find_package(regraft) and pkg-config read. No file names the prefix, so it can be moved.
include(CMakePackageConfigHelpers)

set(made ${PROJECT_BINARY_DIR}/package)
configure_file(${CMAKE_CURRENT_LIST_DIR}/regraft-config.cmake.in ${made}/regraft-config.cmake @ONLY)
write_basic_package_version_file(${made}/regraft-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${made}/regraft-config.cmake ${made}/regraft-config-version.cmake
  DESTINATION ${regraft_LIBDIR}/cmake/regraft)

file(RELATIVE_PATH way_to_prefix /${regraft_LIBDIR}/pkgconfig /)
set(modules regraft)
if(REGRAFT_RUNTIME)
  list(APPEND modules regraft-runtime)
  cmake_path(GET REGRAFT_torch_LIBRARY PARENT_PATH torch_libraries)
endif()
foreach(module ${modules})
  configure_file(${CMAKE_CURRENT_LIST_DIR}/${module}.pc.in ${made}/${module}.pc @ONLY)
  install(FILES ${made}/${module}.pc DESTINATION ${regraft_LIBDIR}/pkgconfig)
endforeach()
