// Tells whether a tensor still has the elements that it had, at a cost that does not grow with it.
//
// A version counter alone misses writes through `.data`, to inference tensors and to a norm's
// statistics. But all that PyTorch writes, it first asks the storage for a mutable pointer to, and
// a storage can be given a hook for the next such request. Memory that others can reach without
// asking is compared by its content: all of it where that is known to be so, else a few words.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace regraft::impl::runtime {

/// It does not keep the tensor's memory.
class WriteWatch {
 public:
  /// Make it before reading the tensor, so that a write which ends meanwhile counts.
  explicit WriteWatch(const at::Tensor& tensor);

  /// Call it after reading, as some kernels ask for a mutable pointer only to read. It forgets all
  /// such requests so far.
  void arm();

  /// Whether this is the watched part of the watched storage, with the same elements.
  bool holds(const at::Tensor& tensor) const;

  /// Whether `holds` can never be true again.
  bool is_spent() const;

 private:
  class Tripwire;

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const void* data_;
  at::ScalarType dtype_;
  at::DimVector sizes_, strides_;
  std::int64_t version_;
  std::size_t digest_;
  std::shared_ptr<Tripwire> wire_;
};

}  // namespace regraft::impl::runtime
