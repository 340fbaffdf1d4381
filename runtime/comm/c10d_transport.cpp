// Collectives on one of PyTorch's process groups.
//
// Gloo's gather goes through a temporary buffer, and its reduce-scatter moves as many bytes as an
// all-reduce. So on a CPU each rank sends its parts straight to where its peers want them.
#include <c10/core/thread_pool.h>
#include <torch/headeronly/version.h>

#include <future>
#include <optional>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <utility>
#include <vector>

#include "comm/transport.hpp"
#include "kernels/transfer.hpp"

namespace regraft::impl::runtime {
namespace {

// PyTorch renamed these, and deprecated the old names.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
#define all_gather_single _allgather_base
#define reduce_scatter_single _reduce_scatter_base
#define all_to_all_single alltoall_base
#endif

/// Messages with one tag are matched in order. These are far from those that programs choose.
constexpr int kTag = 0x72677266;
constexpr int kTagOfMessages = kTag + 1;

/// Gloo rejects some dtypes, such as float8, even where it only moves them.
at::Tensor as_bytes(const at::Tensor& tensor) { return tensor.view(-1).view(at::kByte); }

/// NCCL puts a call that is not asynchronous on the current stream, which is one of ours, and not
/// on the group's own. The host does not wait either way.
template <class Options>
Options options_for(const at::Tensor& tensor) {
  Options options;
  options.asyncOp = tensor.is_cpu();
  return options;
}

/// There is no work for such a call.
Completion completion(c10::intrusive_ptr<c10d::Work> work) {
  return [work = std::move(work)] {
    if (work) work->wait();
  };
}

struct Swap {
  int from, to;
  std::vector<at::Tensor> target, source;
};
using Messages = std::vector<c10::intrusive_ptr<c10d::Work>>;

Messages start(c10d::ProcessGroup& peers, std::vector<Swap> swaps) {
  Messages messages;
  for (Swap& swap : swaps) {
    messages.push_back(peers.recv(swap.target, swap.from, kTag));
    messages.push_back(peers.send(swap.source, swap.to, kTag));
  }
  return messages;
}

class C10dTransport final : public Transport {
 public:
  explicit C10dTransport(std::string name)
      : name_(std::move(name)), size_(group()->getSize()), rank_(group()->getRank()) {}

  int size() const override { return size_; }
  int rank() const override { return rank_; }

  Completion all_gather(const at::Tensor& out, const at::Tensor& in) override {
    at::Tensor target = as_bytes(out);
    at::Tensor source = as_bytes(in);
    if (!in.is_cpu()) {
      return completion(
          group()->all_gather_single(target, source, options_for<c10d::AllgatherOptions>(in)));
    }
    Completion arrive = exchange([&](int /*peer*/) { return source; },
                                 [&](int peer) { return part(target, peer); });
    if (const at::Tensor own = part(target, rank_); own.data_ptr() != source.data_ptr()) {
      kernels::pack(own.view({1, -1}), source);
    }
    return arrive;
  }

  Completion reduce_scatter(const at::Tensor& out, const at::Tensor& in, int divisor) override {
    at::Tensor source = in.view(-1);
    // The first part lands in the result itself, so two ranks need no other buffer.
    const auto buffer = [&] { return in.new_empty({out.numel()}); };
    std::vector parts{out.dtype() == in.dtype() ? out.view(-1) : buffer()};
    Completion arrive;
    if (in.is_cpu() && size_ > 1) {
      while (std::ssize(parts) < size_ - 1) parts.push_back(buffer());
      auto next = parts.begin();
      arrive = exchange([&](int peer) { return part(source, peer); },
                        [&](int /*peer*/) { return *next++; });
      parts.push_back(part(source, rank_));
    } else {
      arrive = completion(group()->reduce_scatter_single(
          parts[0], source, options_for<c10d::ReduceScatterOptions>(in)));
    }
    return [arrive, out, parts, divisor] {
      arrive();
      kernels::sum(out, parts, divisor);
    };
  }

  Completion all_reduce(const at::Tensor& in_place) override {
    std::vector tensors{in_place.is_complex() ? at::view_as_real(in_place) : in_place};
    return completion(group()->allreduce(tensors, options_for<c10d::AllreduceOptions>(in_place)));
  }

  Completion all_to_all(const at::Tensor& out, const at::Tensor& in, Counts sent,
                        Counts received) override {
    const auto in_bytes = [&in](Counts counts) {
      std::vector<std::int64_t> bytes(counts.begin(), counts.end());
      for (std::int64_t& count : bytes) count *= in.element_size();
      return bytes;
    };
    at::Tensor target = as_bytes(out);
    at::Tensor source = as_bytes(in);
    std::vector<std::int64_t> incoming = in_bytes(received);
    std::vector<std::int64_t> outgoing = in_bytes(sent);
    return completion(group()->all_to_all_single(target, source, incoming, outgoing,
                                                 options_for<c10d::AllToAllOptions>(in)));
  }

  Completion send(const at::Tensor& in, int to) override {
    return post(in.is_cpu(),
                [to, source = std::vector{as_bytes(in)}](c10d::ProcessGroup& peers) mutable {
                  return Messages{peers.send(source, to, kTagOfMessages)};
                });
  }

  Completion receive(const at::Tensor& out, int from) override {
    return post(out.is_cpu(),
                [from, target = std::vector{as_bytes(out)}](c10d::ProcessGroup& peers) mutable {
                  return Messages{peers.recv(target, from, kTagOfMessages)};
                });
  }

 private:
  /// Looked up each time, so that a compiled model does not keep a destroyed group alive.
  c10::intrusive_ptr<c10d::ProcessGroup> group() const {
    return c10d::resolve_process_group(name_);
  }

  at::Tensor part(const at::Tensor& flat, int rank) const {
    const std::int64_t size = flat.numel() / size_;
    return flat.narrow(0, rank * size, size);
  }

  /// Sends `outgoing(peer)` to each peer, and receives `incoming(peer)` from it.
  Completion exchange(const auto& outgoing, const auto& incoming) {
    std::vector<Swap> swaps;
    for (int step = 1; step < size_; ++step) {
      const int from = (rank_ + size_ - step) % size_;
      const int to = (rank_ + step) % size_;
      swaps.push_back({from, to, {as_bytes(incoming(from))}, {as_bytes(outgoing(to))}});
    }
    return post(true, [swaps = std::move(swaps)](c10d::ProcessGroup& peers) mutable {
      return start(peers, std::move(swaps));
    });
  }

  /// A GPU's messages start at once, as they follow the current stream.
  Completion post(bool on_cpu, std::function<Messages(c10d::ProcessGroup&)> messages) {
    const auto task = std::make_shared<std::packaged_task<Messages()>>(
        [peers = group(), messages = std::move(messages)]() mutable {
          return std::exchange(messages, {})(*peers);
        });
    if (on_cpu) {
      if (!poster_) poster_.emplace(1);
      poster_->run([task] { (*task)(); });
    } else {
      (*task)();
    }
    return [posted = std::make_shared<std::future<Messages>>(task->get_future())] {
      for (const auto& message : posted->get()) message->wait();
    };
  }

  std::string name_;
  int size_, rank_;
  /// Gloo's reader spins while another thread is posting a message. The system readily preempts a
  /// thread that has been computing, so one that has been asleep does the posting.
  std::optional<c10::ThreadPool> poster_;
};

}  // namespace

std::shared_ptr<Transport> c10d_transport(std::string group) {
  return std::make_shared<C10dTransport>(std::move(group));
}

}  // namespace regraft::impl::runtime
