// The kernels of a pipeline's stages. A message travels in the order in which its type lies in
// memory, which both stages know, so a dense tensor is not copied on either side.
#include <ATen/ops/empty_permuted.h>
#include <ATen/record_function.h>

#include "ir/text.hpp"
#include "ops/kernel.hpp"
#include "ops/literals.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

using Order = std::vector<std::int64_t>;
using Message = Completion (Transport::*)(const at::Tensor&, int);

/// The last two arguments are the other stage and the group.
Transfer carrying(Context& c, const Stack& s, Message message, const at::Tensor& dense) {
  Transport& group = c.comm.group(s.back().toStringRef());
  const std::int64_t peer = s[s.size() - 2].toInt();
  TORCH_CHECK(peer >= 0 && peer < group.size() && peer != group.rank(), "stage ", group.rank(),
              " of ", group.size(), " cannot talk to stage ", peer);
  if (dense.numel() == 0) return {};
  return {.send = [&group, message, dense, peer] {
    RECORD_USER_SCOPE("comm::message");
    return (group.*message)(dense, static_cast<int>(peer));
  }};
}

void send(Context& c, Stack& s, const Order& order) {
  const at::Tensor dense = s[0].toTensor().resolve_conj().resolve_neg().permute(order).contiguous();
  c.prepared = carrying(c, s, &Transport::send, dense);
  s.clear();
}

void receive(Context& c, Stack& s, const Order& order) {
  std::vector<std::int64_t> sizes;
  for (const c10::IValue& size : s[0].toListRef()) sizes.push_back(size.toInt());
  const at::Tensor out = at::empty_permuted(
      sizes, order, at::TensorOptions(s[1].toScalarType()).device(s[2].toDevice()));
  c.prepared = carrying(c, s, &Transport::receive, out.permute(order));
  s = {out};
}

void micro_batch(Context& /*context*/, Stack& s) {
  const at::Tensor batch = s[0].toTensor();
  const std::int64_t dim = s[1].toInt();
  const std::int64_t count = s[3].toInt();
  if (count < 1 || batch.size(dim) % count != 0) {
    throw Error({.message = concat(batch.size(dim), " rows cannot be split into ", count,
                                   " micro-batches")});
  }
  const std::int64_t rows = batch.size(dim) / count;
  s = {batch.narrow(dim, s[2].toInt() * rows, rows)};
}

}  // namespace

Kernel stage_kernel(std::string_view op, const Term& message) {
  if (op == "control.micro_batch") return micro_batch;
  if (op != "comm.send" && op != "comm.receive") return {};
  return [run = op == "comm.send" ? send : receive, order = memory_order(message)](Context& c,
                                                                                   Stack& s) {
    c.collectives.spares().drop();
    run(c, s, order);
  };
}

}  // namespace regraft::impl::runtime
