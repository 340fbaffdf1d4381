#include "runtime/collectives.hpp"

#include <algorithm>
#include <utility>

namespace regraft::runtime {
namespace {

std::int64_t rows_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.dim() > 0,
              "this collective splits rows, so it needs a tensor with dimensions");
  return tensor.size(0);
}

at::Tensor with_rows(const at::Tensor& like, std::int64_t rows) {
  std::vector<std::int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return like.new_empty(shape);
}

/// Transports see only bytes, so a lazy conjugation or negation must be carried out first.
at::Tensor plain(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

at::Tensor padded(const at::Tensor& tensor, std::int64_t rows) {
  if (tensor.size(0) == rows) return plain(tensor);
  at::Tensor buffer = with_rows(tensor, rows);
  buffer.slice(0, 0, tensor.size(0)).copy_(tensor);
  buffer.slice(0, tensor.size(0)).zero_();
  return buffer;
}

}  // namespace

at::Tensor Collectives::all_gather(const at::Tensor& shard, std::int64_t rows) {
  const std::int64_t held = rows_of(shard) * world();
  TORCH_CHECK(rows >= 0 && rows <= held, "the shards hold ", held, " rows, not ", rows);
  const at::Tensor in = plain(shard);
  const at::Tensor out = with_rows(shard, held);
  return start({Lane::gather, out.slice(0, 0, rows), in, false},
               [out, in](Transport& transport) { return transport.all_gather(out, in); });
}

at::Tensor Collectives::reduce_scatter(const at::Tensor& whole, bool mean) {
  const std::int64_t share = (rows_of(whole) + world() - 1) / world();
  const at::Tensor in = padded(whole, share * world());
  const at::Tensor out = with_rows(whole, share);
  return start({Lane::reduce, out, in, mean},
               [out, in](Transport& transport) { return transport.reduce_scatter(out, in); });
}

at::Tensor Collectives::all_reduce(const at::Tensor& x, bool mean) {
  const at::Tensor out = x.clone(at::MemoryFormat::Contiguous);
  return start({Lane::reduce, out, out, mean},
               [out](Transport& transport) { return transport.all_reduce(out); });
}

at::Tensor Collectives::all_to_all(const at::Tensor& x) {
  TORCH_CHECK(rows_of(x) % world() == 0, x.size(0), " rows cannot be split among ", world(),
              " ranks");
  const at::Tensor in = plain(x);
  const at::Tensor out = with_rows(x, x.size(0));
  return start({Lane::gather, out, in, false},
               [out, in](Transport& transport) { return transport.all_to_all(out, in); });
}

void Collectives::wait(const at::Tensor& result) {
  const auto found = std::ranges::find_if(
      pending_, [&result](const Pending& pending) { return pending.result.is_same(result); });
  if (found == pending_.end()) return;
  const Pending pending = std::move(*found);
  pending_.erase(found);
  // Summing and then scaling, as some versions of Gloo return the sum when asked for the mean.
  streams_.launch(pending.lane, [pending, ranks = world()] {
    (*pending.finish)();
    if (pending.mean && ranks > 1) pending.result.div_(ranks);
  });
  streams_.wait(Lane::compute, streams_.record(pending.lane));
}

void Collectives::wait_for_all() {
  while (!pending_.empty()) wait(at::Tensor(pending_.front().result));
}

at::Tensor Collectives::start(Pending pending, std::function<Completion(Transport&)> operation) {
  if (pending.input.numel() == 0) return pending.result;  // it is empty on every rank
  streams_.wait(pending.lane, streams_.record(Lane::compute));
  streams_.launch(pending.lane, [finish = pending.finish, operation = std::move(operation),
                                 &transport = transport_] { *finish = operation(transport); });
  return pending_.emplace_back(std::move(pending)).result;
}

}  // namespace regraft::runtime
