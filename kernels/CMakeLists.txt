regraft_library(kernels . regraft_libtorch)
