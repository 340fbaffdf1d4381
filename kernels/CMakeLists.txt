regraft_library(kernels . regraft_libtorch)
set_source_files_properties(cpu.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math")

# Without OpenMP, PyTorch's parallel_for runs on one thread.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  set_source_files_properties(launch.cpp PROPERTIES COMPILE_OPTIONS "${OpenMP_CXX_FLAGS}")
  target_link_libraries(regraft_kernels PRIVATE ${OpenMP_CXX_LIBRARIES})
endif()

if(REGRAFT_HAS_CUDA)
  target_sources(regraft_kernels PRIVATE gpu.cu)
  target_compile_definitions(regraft_kernels PUBLIC REGRAFT_CUDA)
  target_link_libraries(regraft_kernels PUBLIC CUDA::cudart_static)
  # A register that spills to memory fails our builds. A user's, with any nvcc and GPU, goes on.
  if(REGRAFT_TESTS)
    set_source_files_properties(gpu.cu PROPERTIES
      COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")
  endif()
endif()
