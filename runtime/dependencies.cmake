# What the runtime and the kernels are built against.
set(REGRAFT_TORCH_DIR "" CACHE PATH "Holds LibTorch's include and lib. By default, Python's PyTorch.")

set(torch_folder ${REGRAFT_TORCH_DIR})
if(NOT torch_folder)
  find_package(Python REQUIRED COMPONENTS Interpreter)
endif()
# pip hides the user's packages from a build through environment variables, which -E ignores.
foreach(flag -B -E)
  if(NOT torch_folder)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${flag} -c
        "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endforeach()
if(NOT torch_folder)
  message(FATAL_ERROR "regraft's runtime is built against your own PyTorch, and "
    "${Python_EXECUTABLE} has none. Install it first; if you have, turn the installer's build "
    "isolation off or set REGRAFT_TORCH_DIR. For the engine alone, set REGRAFT_RUNTIME=OFF.")
endif()
# conda's package only links to its libraries, which lie beside the headers in the environment.
file(REAL_PATH ${torch_folder}/lib/libtorch_cpu.so torch_library)
cmake_path(GET torch_library PARENT_PATH torch_libraries)
# Nowhere else, as the search path may hold another PyTorch.
foreach(name c10 torch torch_cpu)
  find_library(REGRAFT_${name}_LIBRARY ${name} PATHS ${torch_libraries} NO_DEFAULT_PATH REQUIRED)
endforeach()
find_path(REGRAFT_TORCH_INCLUDE_DIR ATen/ATen.h
  PATHS ${torch_folder}/include ${torch_libraries}/../include NO_DEFAULT_PATH REQUIRED)
set(torch_version_header ${REGRAFT_TORCH_INCLUDE_DIR}/torch/headeronly/version.h)
if(EXISTS ${torch_version_header})
  file(STRINGS ${torch_version_header} torch_version REGEX "define TORCH_VERSION_M(AJ|IN)OR")
  string(REGEX MATCHALL "[0-9]+" torch_version "${torch_version}")
  list(JOIN torch_version . torch_version)
endif()
if(NOT torch_version VERSION_GREATER_EQUAL 2.11)
  message(FATAL_ERROR "regraft needs PyTorch 2.11 or later, and the one in ${torch_folder} is older.")
endif()
find_library(REGRAFT_TORCH_CUDA_LIBRARY torch_cuda PATHS ${torch_libraries} NO_DEFAULT_PATH)

add_library(regraft_libtorch INTERFACE)
target_include_directories(regraft_libtorch SYSTEM INTERFACE ${REGRAFT_TORCH_INCLUDE_DIR})
target_compile_definitions(regraft_libtorch INTERFACE USE_DISTRIBUTED)
target_link_libraries(regraft_libtorch INTERFACE
  ${REGRAFT_torch_LIBRARY} ${REGRAFT_torch_cpu_LIBRARY} ${REGRAFT_c10_LIBRARY})

# Sets REGRAFT_HAS_CUDA and REGRAFT_HAS_NCCL. Without either, the rest still builds.
option(REGRAFT_CUDA "Build for GPUs, if nvcc is there" ON)

include(CheckLanguage)
if(REGRAFT_CUDA)
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  check_language(CUDA)
endif()
if(REGRAFT_CUDA AND CMAKE_CUDA_COMPILER)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    message(FATAL_ERROR "CMake ${CMAKE_VERSION} cannot compile CUDA as C++20. Use 3.25.2 or later, "
      "or set REGRAFT_CUDA=OFF.")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to build for")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  set(REGRAFT_HAS_CUDA ON)

  # PyTorch's own copy comes first, as one process loads only one.
  set(places ${torch_folder}/../nvidia/nccl ${CUDAToolkit_LIBRARY_ROOT} ${CUDAToolkit_BIN_DIR}/..)
  find_path(REGRAFT_NCCL_INCLUDE_DIR nccl.h HINTS ${places} PATH_SUFFIXES include)
  find_library(REGRAFT_NCCL_LIBRARY NAMES libnccl.so.2 nccl HINTS ${places} PATH_SUFFIXES lib lib64)
  if(REGRAFT_NCCL_INCLUDE_DIR AND REGRAFT_NCCL_LIBRARY)
    set(REGRAFT_HAS_NCCL ON)
  endif()
endif()
