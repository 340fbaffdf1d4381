#include "nccl/transport.hpp"

#include <ATen/core/Tensor.h>

#include "kernels/transfer.hpp"
#include "nccl/communicators.hpp"

namespace regraft::impl::runtime {
namespace {

/// What NCCL adds up: a complex number is two real ones.
std::pair<std::size_t, ncclDataType_t> summands(const at::Tensor& tensor) {
  const auto count = static_cast<std::size_t>(tensor.numel());
  switch (tensor.scalar_type()) {
    case at::kFloat: return {count, ncclFloat32};
    case at::kBFloat16: return {count, ncclBfloat16};
    case at::kHalf: return {count, ncclFloat16};
    case at::kDouble: return {count, ncclFloat64};
    case at::kComplexFloat: return {2 * count, ncclFloat32};
    case at::kComplexDouble: return {2 * count, ncclFloat64};
    case at::kByte: return {count, ncclUint8};
    case at::kChar: return {count, ncclInt8};
    case at::kInt: return {count, ncclInt32};
    case at::kLong: return {count, ncclInt64};
    default: TORCH_CHECK(false, "NCCL cannot add up ", tensor.dtype());
  }
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(std::shared_ptr<Communicators> all, const NcclGroup& group)
      : all_(std::move(all)), own_(all_->join(group)), size_(group.size), rank_(group.rank) {}

  int size() const override { return size_; }
  int rank() const override { return rank_; }

  Completion all_gather(const at::Tensor& out, const at::Tensor& in) override {
    return enqueue("an all-gather", [&](ncclComm_t peers, cudaStream_t stream) {
      return ncclAllGather(in.data_ptr(), out.data_ptr(), in.nbytes(), ncclUint8, peers, stream);
    });
  }

  Completion reduce_scatter(const at::Tensor& out, const at::Tensor& in, int divisor) override {
    const at::Tensor total = out.dtype() == in.dtype() ? out.view(-1) : in.new_empty({out.numel()});
    const auto [count, type] = summands(total);
    Completion end = enqueue("a reduce-scatter", [&](ncclComm_t peers, cudaStream_t stream) {
      return ncclReduceScatter(in.data_ptr(), total.data_ptr(), count, type, ncclSum, peers,
                               stream);
    });
    kernels::sum(out, total, divisor);
    return end;
  }

  Completion all_reduce(const at::Tensor& in_place) override {
    const auto [count, type] = summands(in_place);
    return enqueue("an all-reduce", [&](ncclComm_t peers, cudaStream_t stream) {
      void* data = in_place.data_ptr();
      return ncclAllReduce(data, data, count, type, ncclSum, peers, stream);
    });
  }

  Completion all_to_all(const at::Tensor& out, const at::Tensor& in, Counts sent,
                        Counts received) override {
    const auto bytes = [this](const at::Tensor& all, Counts counts, int peer) {
      return counts.empty() ? all.nbytes() / size_ : counts[peer] * all.itemsize();
    };
    return enqueue("an all-to-all", [&](ncclComm_t peers, cudaStream_t stream) {
      auto* source = static_cast<char*>(in.data_ptr());
      auto* target = static_cast<char*>(out.data_ptr());
      for (int peer = 0; peer < size_; ++peer) {
        const std::size_t outgoing = bytes(in, sent, peer);
        const std::size_t incoming = bytes(out, received, peer);
        for (const ncclResult_t status :
             {ncclSend(source, outgoing, ncclUint8, peer, peers, stream),
              ncclRecv(target, incoming, ncclUint8, peer, peers, stream)}) {
          if (status != ncclSuccess) return status;
        }
        source += outgoing;
        target += incoming;
      }
      return ncclSuccess;
    });
  }

  Completion send(const at::Tensor& in, int to) override {
    return enqueue("a send", [&](ncclComm_t peers, cudaStream_t stream) {
      return ncclSend(in.data_ptr(), in.nbytes(), ncclUint8, to, peers, stream);
    });
  }

  Completion receive(const at::Tensor& out, int from) override {
    return enqueue("a receive", [&](ncclComm_t peers, cudaStream_t stream) {
      return ncclRecv(out.data_ptr(), out.nbytes(), ncclUint8, from, peers, stream);
    });
  }

 private:
  /// The stream's order is all that its later work needs.
  Completion enqueue(const char* what, const Communicators::Calls& calls) {
    all_->enqueue(own_, what, calls);
    return [all = all_] { all->throw_if_aborted(); };
  }

  std::shared_ptr<Communicators> all_;
  ncclComm_t own_;
  int size_, rank_;
};

}  // namespace

std::string nccl_unique_id() {
  ncclUniqueId id;
  const ncclResult_t status = ncclGetUniqueId(&id);
  TORCH_CHECK(status == ncclSuccess, "NCCL gives no id: ", ncclGetErrorString(status));
  return {id.internal, sizeof id.internal};
}

std::map<std::string, std::shared_ptr<Transport>> nccl_transports(
    const std::map<std::string, NcclGroup>& groups, c10::Device device,
    std::chrono::milliseconds timeout) {
  const auto all = std::make_shared<Communicators>(device, timeout);
  std::map<std::string, std::shared_ptr<Transport>> transports;
  for (const auto& [name, group] : groups)
    transports[name] = std::make_shared<NcclTransport>(all, group);
  return transports;
}

}  // namespace regraft::impl::runtime
