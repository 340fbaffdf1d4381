#include <ATen/core/Tensor.h>

#include "comm/transport.hpp"

namespace regraft::impl::runtime {
namespace {

class LocalTransport final : public Transport {
 public:
  int size() const override { return 1; }
  int rank() const override { return 0; }
  Completion all_gather(const at::Tensor& out, const at::Tensor& in) override {
    return copy(out, in);
  }
  Completion reduce_scatter(const at::Tensor& out, const at::Tensor& in, int /*divisor*/) override {
    return copy(out, in);
  }
  Completion all_to_all(const at::Tensor& out, const at::Tensor& in, Counts /*sent*/,
                        Counts /*received*/) override {
    return copy(out, in);
  }
  Completion all_reduce(const at::Tensor& /*in_place*/) override {
    return [] {};
  }
  Completion send(const at::Tensor& /*in*/, int /*to*/) override {
    TORCH_CHECK(false, "this rank is alone, so it can send to none");
  }
  Completion receive(const at::Tensor& /*out*/, int /*from*/) override {
    TORCH_CHECK(false, "this rank is alone, so it can receive from none");
  }

 private:
  static Completion copy(const at::Tensor& out, const at::Tensor& in) {
    if (out.data_ptr() != in.data_ptr()) out.view(-1).copy_(in.view(-1));
    return [] {};
  }
};

}  // namespace

std::shared_ptr<Transport> local_transport() { return std::make_shared<LocalTransport>(); }

}  // namespace regraft::impl::runtime
