#include <ATen/ops/empty_like.h>
#include <ATen/ops/sum.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <utility>
#include <vector>

#include "runtime/transport.hpp"

namespace regraft::runtime {
namespace {

/// Gloo rejects some dtypes, such as float8, even where it only moves them.
at::Tensor as_bytes(const at::Tensor& tensor) { return tensor.view(-1).view(at::kByte); }

Completion completion(c10::intrusive_ptr<c10d::Work> work) {
  return [work = std::move(work)] { work->wait(); };
}

class C10dTransport final : public Transport {
 public:
  explicit C10dTransport(std::string name) : name_(std::move(name)), size_(group()->getSize()) {}

  int size() const override { return size_; }

  Completion all_gather(const at::Tensor& out, const at::Tensor& in) override {
    at::Tensor target = as_bytes(out);
    at::Tensor source = as_bytes(in);
    return completion(group()->all_gather_single(target, source));
  }

  Completion reduce_scatter(const at::Tensor& out, const at::Tensor& in) override {
    at::Tensor target = out;
    at::Tensor source = in;
    if (!in.is_cpu()) return completion(group()->reduce_scatter_single(target, source));
    // Gloo's own reduce-scatter moves as many bytes as an all-reduce. This moves half of that.
    const at::Tensor parts = at::empty_like(in);
    return [arrive = all_to_all(parts, in), parts, flat = out.view(-1), ranks = size_]() mutable {
      arrive();
      at::sum_out(flat, parts.view({ranks, -1}), 0);
    };
  }

  Completion all_reduce(const at::Tensor& in_place) override {
    std::vector tensors{in_place.is_complex() ? at::view_as_real(in_place) : in_place};
    return completion(group()->allreduce(tensors));
  }

  Completion all_to_all(const at::Tensor& out, const at::Tensor& in) override {
    at::Tensor target = as_bytes(out);
    at::Tensor source = as_bytes(in);
    std::vector<std::int64_t> equal_parts;
    return completion(group()->all_to_all_single(target, source, equal_parts, equal_parts));
  }

 private:
  /// Looked up each time, so that a compiled model does not keep a destroyed group alive.
  c10::intrusive_ptr<c10d::ProcessGroup> group() const {
    return c10d::resolve_process_group(name_);
  }

  std::string name_;
  int size_;
};

}  // namespace

std::shared_ptr<Transport> c10d_transport(std::string group) {
  return std::make_shared<C10dTransport>(std::move(group));
}

}  // namespace regraft::runtime
