// How tensors travel between ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace at {
class Tensor;
}

namespace regraft::impl::runtime {

/// Finishes a started operation. Afterwards its output is valid, and its buffers may be freed.
using Completion = std::function<void()>;

/// For each rank, a number of elements. None stands for equal parts.
using Counts = std::span<const std::int64_t>;

/// Each call starts an operation and returns. All ranks must make the same calls in the same order,
/// on contiguous tensors of the same sizes. Reductions are sums.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int size() const = 0;
  virtual int rank() const = 0;
  /// `out` is `size()` times as large as `in`, which may be this rank's part of it.
  virtual Completion all_gather(const at::Tensor& out, const at::Tensor& in) = 0;
  /// `in` is `size()` times as large as `out`, which takes the sum over `divisor` in its own dtype.
  virtual Completion reduce_scatter(const at::Tensor& out, const at::Tensor& in, int divisor) = 0;
  virtual Completion all_reduce(const at::Tensor& in_place) = 0;
  /// What one rank has `sent` to another, that one has `received` from it.
  virtual Completion all_to_all(const at::Tensor& out, const at::Tensor& in, Counts sent,
                                Counts received) = 0;

  /// These two concern two ranks alone, whose messages match in their order. A send may not end
  /// before its receive has started.
  virtual Completion send(const at::Tensor& in, int to) = 0;
  virtual Completion receive(const at::Tensor& out, int from) = 0;
};

/// For one process, where every collective is a copy.
std::shared_ptr<Transport> local_transport();

/// For the process group that PyTorch has registered under this name.
std::shared_ptr<Transport> c10d_transport(std::string group);

}  // namespace regraft::impl::runtime
