find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The package in the build folder: the extension modules, and links to the sources and rules.
set(package ${PROJECT_BINARY_DIR}/python/regraft)
file(MAKE_DIRECTORY ${package})
file(GLOB present ${package}/*)
foreach(path ${present})
  if(IS_SYMLINK ${path})
    file(REMOVE ${path})
  endif()
endforeach()
file(GLOB sources CONFIGURE_DEPENDS regraft/*)
list(FILTER sources EXCLUDE REGEX __pycache__)
foreach(source ${sources} ${PROJECT_SOURCE_DIR}/rules)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

# What lets torch.compile find the backend by its name. A wheel has this from pyproject.toml.
set(about ${package}-${PROJECT_VERSION}.dist-info)
file(WRITE ${about}/METADATA "Metadata-Version: 2.1\nName: regraft\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${about}/entry_points.txt "[torch_dynamo_backends]\nregraft = regraft:_named_backend\n")

function(regraft_extension name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  add_dependencies(regraft_product ${name})
  if(SKBUILD)
    install(TARGETS ${name} DESTINATION regraft)
  endif()
endfunction()

regraft_extension(_engine building.cpp engine_module.cpp outline.cpp planning.cpp terms.cpp)
target_link_libraries(_engine PRIVATE regraft_tools)
regraft_locate(engine_module.cpp ${regraft_LIBDIR})

file(REMOVE ${package}/built_against.txt)
if(REGRAFT_RUNTIME)
  # It is only loaded after PyTorch, so it needs no path to PyTorch's libraries.
  find_library(REGRAFT_torch_python_LIBRARY torch_python HINTS ${torch_folder}/lib REQUIRED)
  regraft_extension(_runtime gradient_watch.cpp runtime_module.cpp)
  target_link_libraries(_runtime PRIVATE regraft_executor ${REGRAFT_torch_python_LIBRARY})
  if(REGRAFT_HAS_NCCL AND REGRAFT_TORCH_CUDA_LIBRARY)
    target_link_libraries(_runtime PRIVATE regraft_nccl ${REGRAFT_NCCL_LIBRARY})
  endif()

  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_folder}/version.py)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import runpy, sys; v = runpy.run_path(sys.argv[1]); print(v['__version__'], v['cuda'] or '')"
      ${torch_folder}/version.py
    OUTPUT_FILE ${package}/built_against.txt COMMAND_ERROR_IS_FATAL ANY)
  if(SKBUILD)
    install(FILES ${package}/built_against.txt DESTINATION regraft)
  endif()
endif()
