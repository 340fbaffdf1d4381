// The collectives of the comm dialect: padding, packing, averaging, and the ordering between lanes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/spare_buffers.hpp"
#include "runtime/streams.hpp"
#include "runtime/transport.hpp"

namespace regraft::runtime {

using Tensors = std::vector<at::Tensor>;
/// Of the results. Without one, they have the arguments'.
using Dtype = std::optional<at::ScalarType>;

/// Each collective returns at once, with tensors that only `wait` may be given. Several arguments,
/// which must be of one dtype, travel in one packed buffer.
class Collectives {
 public:
  explicit Collectives(Streams& streams) : streams_(streams) {}

  Tensors all_gather(Transport& group, at::TensorList shards, at::IntArrayRef rows,
                     Dtype dtype = {});
  Tensors reduce_scatter(Transport& group, at::TensorList wholes, bool mean, Dtype dtype = {});
  Tensors all_reduce(Transport& group, at::TensorList tensors, bool mean);
  at::Tensor all_to_all(Transport& group, const at::Tensor& x);

  /// Finishes all results of the collective. Does nothing for a tensor that is already finished.
  void wait(const at::Tensor& result);
  void wait_for_all();

  SpareBuffers& spares() { return spares_; }

 private:
  struct Pending {
    Lane lane;
    Tensors results;
    /// Held until the wait, so that the allocator cannot hand it out while another lane reads it.
    at::Tensor input;
    /// What is left to do once the transport is done.
    std::function<void()> epilogue = [] {};
    std::shared_ptr<Completion> finish = std::make_shared<Completion>([] {});
  };

  at::Tensor with_rows(const at::Tensor& like, std::int64_t rows, at::ScalarType dtype);
  /// A matrix whose row i holds part i of each tensor.
  at::Tensor packed(at::TensorList tensors, std::int64_t parts);
  Tensors start(Pending pending, std::function<Completion()> operation);

  Streams& streams_;
  SpareBuffers spares_;
  std::vector<Pending> pending_;
};

}  // namespace regraft::runtime
