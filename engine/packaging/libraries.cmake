# How the project's libraries are declared, and where its files go.

if(SKBUILD)
  # All of a wheel lies in its Python package.
  set(CMAKE_INSTALL_BINDIR regraft/bin)
  set(CMAKE_INSTALL_DATADIR .)
endif()
include(GNUInstallDirs)

# The build folder is laid out as an installation is, so the same relative paths find the rules.
foreach(kind BINDIR LIBDIR DATADIR INCLUDEDIR)
  cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_${kind} BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX}
    OUTPUT_VARIABLE regraft_${kind})
  if(regraft_${kind} MATCHES "^\\.\\.")
    message(FATAL_ERROR "regraft needs CMAKE_INSTALL_${kind} to lie within the install prefix.")
  endif()
endforeach()
cmake_path(SET regraft_rules NORMALIZE ${regraft_DATADIR}/regraft/rules)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY $<1:${PROJECT_BINARY_DIR}/${regraft_BINDIR}>)

# Gives SOURCE the project's version, and the way from FOLDER to the standard sets.
function(regraft_locate source folder)
  cmake_path(RELATIVE_PATH regraft_rules BASE_DIRECTORY ${folder} OUTPUT_VARIABLE way)
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS
    REGRAFT_VERSION="${PROJECT_VERSION}" REGRAFT_WAY_TO_RULES="${way}")
endfunction()

# Declares the private library regraft_NAME, whose sources are in FOLDER and whose headers are
# included as "NAME/header.hpp". Each library has an include root of its own, so including a header
# of a library that is not linked does not compile.
function(regraft_library name folder)
  set(root ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${root})
  cmake_path(ABSOLUTE_PATH folder NORMALIZE)
  file(CREATE_LINK ${folder} ${root}/${name} SYMBOLIC)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(regraft_${name} STATIC EXCLUDE_FROM_ALL ${sources})
  target_include_directories(regraft_${name} PUBLIC ${root})
  target_link_libraries(regraft_${name} PUBLIC ${ARGN})
endfunction()

# Declares regraft::COMPONENT: the shared library libFILE, which is all of the private library
# INTERFACE, with the headers in ./include.
function(regraft_component component file interface)
  set(target regraft_${component}_shared)
  add_library(${target} SHARED $<TARGET_OBJECTS:${interface}>)
  add_library(regraft::${component} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${component} OUTPUT_NAME ${file}
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    LIBRARY_OUTPUT_DIRECTORY $<1:${PROJECT_BINARY_DIR}/${regraft_LIBDIR}>
    INSTALL_RPATH "$ORIGIN;${CMAKE_INSTALL_RPATH}" INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(${target} PRIVATE ${interface})
  target_compile_features(${target} INTERFACE cxx_std_20)
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${regraft_INCLUDEDIR}>)
  add_dependencies(regraft_product ${target})
  install(TARGETS ${target} EXPORT regraft-${component} DESTINATION ${regraft_LIBDIR})
  install(EXPORT regraft-${component} NAMESPACE regraft:: DESTINATION ${regraft_LIBDIR}/cmake/regraft)
  install(DIRECTORY include/ DESTINATION ${regraft_INCLUDEDIR})
endfunction()
