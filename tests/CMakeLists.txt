add_compile_options(-O1)

regraft_library(support support regraft_tools)

function(regraft_test name)
  add_test(NAME ${name} COMMAND ${name}_tests)
  set_target_properties(${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name}_tests PRIVATE regraft_support ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77
    ENVIRONMENT "REGRAFT_RULES=${PROJECT_SOURCE_DIR}/rules;NCCL_SOCKET_IFNAME=lo")
endfunction()

function(regraft_catch_test name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*_test.cpp)
  add_executable(${name}_tests ${sources})
  regraft_test(${name} Catch2::Catch2WithMain ${ARGN})
endfunction()

if(REGRAFT_HAS_NCCL)
  add_executable(gpu_tests nccl/linked.cpp)
  regraft_test(gpu regraft_executor regraft_nccl ${REGRAFT_NCCL_LIBRARY})
  # PyTorch's CUDA library only registers itself, so the linker would leave it out.
  if(REGRAFT_TORCH_CUDA_LIBRARY)
    target_link_libraries(gpu_tests PRIVATE -Wl,--no-as-needed ${REGRAFT_TORCH_CUDA_LIBRARY})
  endif()
endif()
if(REGRAFT_TESTS STREQUAL gpu)
  return()
endif()

find_package(Catch2 REQUIRED)
if(Catch2_VERSION VERSION_LESS 3)
  target_compile_definitions(regraft_support INTERFACE REGRAFT_CATCH_2)
endif()
regraft_catch_test(engine)

# These see what a host sees: the public headers and the shared library.
file(GLOB sources CONFIGURE_DEPENDS api/*_test.cpp)
add_executable(api_tests ${sources})
set_target_properties(api_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(api_tests PRIVATE .)
target_compile_definitions(api_tests PRIVATE REGRAFT_SOURCE="${PROJECT_SOURCE_DIR}"
  $<TARGET_PROPERTY:regraft_support,INTERFACE_COMPILE_DEFINITIONS>)
target_link_libraries(api_tests PRIVATE regraft::engine regraft_boost Catch2::Catch2WithMain)
add_test(NAME api COMMAND api_tests)

# The examples are also built against an installation, in test_embedding.py. Here they meet the
# sanitizers and clang-tidy.
set(examples ${PROJECT_SOURCE_DIR}/docs/examples)
enable_language(C)
add_subdirectory(${examples}/c_host c_host)
add_subdirectory(${examples}/calculator calculator)
set_target_properties(c_host PROPERTIES LINKER_LANGUAGE CXX)
add_test(NAME c_host COMMAND c_host)
if(REGRAFT_RUNTIME)
  add_subdirectory(${examples}/run_graph run_graph)
endif()

if(REGRAFT_RUNTIME)
  regraft_catch_test(runtime regraft_executor)
  # It compiles gpu.cu for the CPU, and so takes only the CPU's kernels from their library.
  regraft_catch_test(kernels regraft_kernels)
  target_compile_options(kernels_tests PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)
  foreach(name cuda_build devices)
    add_library(${name}_double MODULE doubles/${name}.cpp)
    target_link_libraries(${name}_double PRIVATE regraft_libtorch)
  endforeach()
endif()
if(REGRAFT_HAS_NCCL)
  regraft_catch_test(nccl regraft_executor regraft_nccl)
  target_sources(nccl_tests PRIVATE doubles/nccl.cpp)
endif()

# Every build compiles the fuzz targets, but only one has libFuzzer to link them with.
foreach(name cases graph ops rules)
  if(REGRAFT_SANITIZE STREQUAL fuzz)
    add_executable(${name}_fuzzer fuzz/${name}_fuzzer.cpp)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name}_fuzzer OBJECT fuzz/${name}_fuzzer.cpp)
  endif()
  target_link_libraries(${name}_fuzzer PRIVATE regraft_support)
endforeach()
