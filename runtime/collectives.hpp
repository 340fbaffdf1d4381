// The operators of the comm dialect: padding, averaging, and the ordering between lanes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/streams.hpp"
#include "runtime/transport.hpp"

namespace regraft::runtime {

/// Each collective returns at once, with a tensor that only `wait` may be given.
class Collectives {
 public:
  Collectives(Transport& transport, Streams& streams) : transport_(transport), streams_(streams) {}

  int world() const { return transport_.size(); }

  at::Tensor all_gather(const at::Tensor& shard, std::int64_t rows);
  at::Tensor reduce_scatter(const at::Tensor& whole, bool mean);
  at::Tensor all_reduce(const at::Tensor& x, bool mean);
  at::Tensor all_to_all(const at::Tensor& x);

  /// Does nothing for a tensor that is already finished.
  void wait(const at::Tensor& result);
  void wait_for_all();

 private:
  struct Pending {
    Lane lane;
    at::Tensor result;
    /// Held until the wait, so that the allocator cannot hand it out while another lane reads it.
    at::Tensor input;
    bool mean;
    std::shared_ptr<Completion> finish = std::make_shared<Completion>([] {});
  };

  at::Tensor start(Pending pending, std::function<Completion(Transport&)> operation);

  Transport& transport_;
  Streams& streams_;
  std::vector<Pending> pending_;
};

}  // namespace regraft::runtime
