// Tensors whose bytes lie outside their device's memory.
//
// Such a tensor keeps its device and its type, and every operator can still use it, if slowly. On a
// CPU it maps a file, and for a GPU it is pinned host memory, which the GPU can address. A file has
// no name from the start, so the system removes it with its tensor, however the process ends.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "comm/collectives.hpp"
#include "streams/streams.hpp"

namespace regraft::impl::runtime {

bool is_offloaded(const at::Tensor& tensor);

/// These copy the tensor with its strides. An empty `folder` is the system's for temporary files.
Transfer offload(const at::Tensor& x, const std::string& folder);
Transfer fetch(const at::Tensor& x);

/// Moves the storage of tensors in place, so that all their views follow. The copies start at once,
/// on the copy stream, and nothing may write the tensors until `finish`.
class Relocation {
 public:
  /// Out of the device's memory if there is a folder, and else into it.
  Relocation(const Tensors& tensors, const std::optional<std::string>& folder);
  ~Relocation();

  /// After an error, the tensors that it could not move are where they were.
  void finish();

 private:
  struct Move {
    at::Tensor tensor, target;
    std::unique_ptr<Streams> streams;
    Completion end;
  };
  std::vector<Move> moves_;
};

}  // namespace regraft::impl::runtime
