// Prepares the transfers of the comm dialect: their buffers, padding, packing and averaging.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "comm/spare_buffers.hpp"
#include "comm/transport.hpp"

namespace regraft::impl::runtime {

using Tensors = std::vector<at::Tensor>;
/// Of the results. Without one, they have the arguments'.
using Dtype = std::optional<at::ScalarType>;

/// It has its memory, and is yet to be sent.
struct Transfer {
  Tensors results = {};
  /// The buffers that nothing else has.
  Tensors staging = {};
  /// None where there is nothing to send. The results are valid after its completion.
  std::function<Completion()> send = {};

  /// Starts it, and gives what ends it.
  Completion start() const;
};

/// Several arguments, which must be of one dtype, travel in one packed buffer.
class Collectives {
 public:
  Transfer all_gather(Transport& group, at::TensorList shards, at::IntArrayRef rows,
                      Dtype dtype = {});
  Transfer reduce_scatter(Transport& group, at::TensorList wholes, bool mean, Dtype dtype = {});
  Transfer all_reduce(Transport& group, at::TensorList tensors, bool mean);
  Transfer all_to_all(Transport& group, const at::Tensor& x);
  /// Takes rows to their experts, or `back`. Those after the last group stay here, at the end.
  /// Zeros stand for any that x lacks, so that a rank which has failed still sends what is
  /// expected.
  Transfer all_to_all(Transport& group, const at::Tensor& x, const at::Tensor& ends,
                      std::int64_t rows, bool back);
  /// A copy from a GPU lands in pinned memory. Unless it `overlaps`, the host waits for it.
  static Transfer copy(const at::Tensor& x, c10::Device device, bool overlaps);

  SpareBuffers& spares() { return spares_; }

 private:
  at::Tensor with_rows(const at::Tensor& like, std::int64_t rows, at::ScalarType dtype);
  /// A matrix whose row i holds part i of each tensor, divided.
  at::Tensor packed(at::TensorList tensors, std::int64_t parts, int divisor);

  SpareBuffers spares_;
};

}  // namespace regraft::impl::runtime
