regraft_library(runtime . regraft_syntax regraft_kernels)

# Whoever links this also links NCCL, or in tests its double.
if(REGRAFT_HAS_NCCL)
  add_library(regraft_nccl STATIC nccl/communicators.cpp nccl/transport.cpp)
  target_include_directories(regraft_nccl SYSTEM PUBLIC ${REGRAFT_NCCL_INCLUDE_DIR})
  target_compile_definitions(regraft_nccl PUBLIC REGRAFT_NCCL)
  target_link_libraries(regraft_nccl PUBLIC regraft_runtime)
endif()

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
if(REGRAFT_HAS_NCCL AND REGRAFT_TORCH_CUDA_LIBRARY)
  target_link_libraries(_runtime PRIVATE regraft_nccl ${REGRAFT_NCCL_LIBRARY})
endif()
