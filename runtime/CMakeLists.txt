find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The runtime must be built against the very PyTorch that Python will import.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT torch_folder)
  message(FATAL_ERROR "The runtime needs PyTorch, which ${Python_EXECUTABLE} does not have.")
endif()
find_path(REGRAFT_TORCH_INCLUDE_DIR ATen/ATen.h HINTS ${torch_folder}/include REQUIRED)
foreach(name c10 torch torch_cpu torch_python)
  find_library(REGRAFT_${name}_LIBRARY ${name} HINTS ${torch_folder}/lib REQUIRED)
endforeach()

add_library(regraft_libtorch INTERFACE)
target_include_directories(regraft_libtorch SYSTEM INTERFACE ${REGRAFT_TORCH_INCLUDE_DIR})
target_compile_definitions(regraft_libtorch INTERFACE USE_DISTRIBUTED)
target_link_libraries(regraft_libtorch INTERFACE
  ${REGRAFT_torch_LIBRARY} ${REGRAFT_torch_cpu_LIBRARY} ${REGRAFT_c10_LIBRARY})

add_subdirectory(${PROJECT_SOURCE_DIR}/kernels ${PROJECT_BINARY_DIR}/kernels)
regraft_library(runtime . regraft_syntax regraft_kernels)

# The package in the build folder: the two extension modules, and links to the sources and rules.
set(package ${PROJECT_BINARY_DIR}/python/regraft)
file(MAKE_DIRECTORY ${package})
file(GLOB stale ${package}/*.py ${package}/*.pyi)
file(REMOVE ${package}/rules ${package}/_verify ${stale})
file(GLOB sources CONFIGURE_DEPENDS python/regraft/*.py python/regraft/*.pyi)
foreach(source ${sources} ${CMAKE_CURRENT_SOURCE_DIR}/python/regraft/_verify ${PROJECT_SOURCE_DIR}/rules)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

# What lets torch.compile find the backend by its name.
set(about ${package}-${PROJECT_VERSION}.dist-info)
file(WRITE ${about}/METADATA "Metadata-Version: 2.1\nName: regraft\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${about}/entry_points.txt "[torch_dynamo_backends]\nregraft = regraft._api:named_backend\n")

foreach(name engine runtime)
  pybind11_add_module(_${name} NO_EXTRAS python/${name}_module.cpp)
  set_target_properties(_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  add_dependencies(product _${name})
endforeach()
target_sources(_engine PRIVATE python/outline.cpp python/planning.cpp python/terms.cpp)
target_link_libraries(_engine PRIVATE regraft_workbench)
target_link_libraries(_runtime PRIVATE regraft_runtime ${REGRAFT_torch_python_LIBRARY})
