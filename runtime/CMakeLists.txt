regraft_library(streams streams regraft_syntax regraft_libtorch)
regraft_library(comm comm regraft_streams regraft_kernels)
regraft_library(ops ops regraft_comm)
regraft_library(executor executor regraft_ops regraft_analysis)

# Whoever links this also links NCCL, or in tests its double.
if(REGRAFT_HAS_NCCL)
  regraft_library(nccl nccl regraft_comm)
  target_include_directories(regraft_nccl SYSTEM PUBLIC ${REGRAFT_NCCL_INCLUDE_DIR})
  target_compile_definitions(regraft_nccl PUBLIC REGRAFT_NCCL)
endif()

if(NOT SKBUILD)
  regraft_library(runtime_api api regraft_executor)
  target_include_directories(regraft_runtime_api PRIVATE include ${PROJECT_BINARY_DIR}/include/api)
  if(REGRAFT_HAS_NCCL AND REGRAFT_TORCH_CUDA_LIBRARY)
    target_link_libraries(regraft_runtime_api PUBLIC regraft_nccl ${REGRAFT_NCCL_LIBRARY})
  endif()
  regraft_component(runtime regraft_runtime regraft_runtime_api)
  target_link_libraries(regraft_runtime_shared PUBLIC regraft::engine
    ${REGRAFT_torch_LIBRARY} ${REGRAFT_torch_cpu_LIBRARY} ${REGRAFT_c10_LIBRARY})
  target_include_directories(regraft_runtime_shared SYSTEM INTERFACE
    ${REGRAFT_TORCH_INCLUDE_DIR} ${REGRAFT_TORCH_INCLUDE_DIR}/torch/csrc/api/include)
  # PyTorch's CUDA library only registers itself, so the linker would leave it out.
  if(REGRAFT_TORCH_CUDA_LIBRARY)
    target_link_libraries(regraft_runtime_shared PRIVATE -Wl,--no-as-needed ${REGRAFT_TORCH_CUDA_LIBRARY})
  endif()
endif()
