// The kernels of a pipeline's stages.
#include "ops/stage_kernels.hpp"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <map>

#include "ir/size.hpp"
#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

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

void send(Context& c, Stack& s) {
  c.collectives.spares().drop();
  const at::Tensor dense = s[0].toTensor().resolve_conj().resolve_neg().contiguous();
  c.prepared = carrying(c, s, &Transport::send, dense);
  s.clear();
}

void receive(Context& c, Stack& s) {
  c.collectives.spares().drop();
  std::vector<std::int64_t> sizes;
  for (const c10::IValue& size : s[0].toListRef()) sizes.push_back(size.toInt());
  const at::Tensor out =
      at::empty(sizes, at::TensorOptions(s[1].toScalarType()).device(s[2].toDevice()));
  c.prepared = carrying(c, s, &Transport::receive, out);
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

/// That of an integer's type, or those of a tensor's.
List sizes_in(const Term& type) {
  if (const auto* tensor = type.get<TensorType>()) return tensor->shape;
  return type.is<Word>() ? type.as<Word>().parameters : List();
}

/// The operands tell what the symbols in their types stand for.
Kernel evaluation(const Graph& graph, NodeId node) {
  const List wanted = sizes_in(graph.type(graph.result(node)));
  const Term known = graph.argument(node, 0);
  if (wanted.size() != 1 || !std::ranges::all_of(known.as<List>(), &Term::is<ValueId>))
    throw Error({.message = "sym.evaluate takes values, and needs a type such as int<2*s0>"});
  std::map<std::string, std::pair<std::size_t, std::int64_t>> places;
  for (std::size_t i = 0; const UseId use : graph.operands(node)) {
    for (std::int64_t d = 0; const Term& size : sizes_in(graph.type(graph.value(use))))
      places.try_emplace(to_string(size), i, d++);
    ++i;
  }
  return [size = size_of(wanted[0]), places](Context& /*context*/, Stack& s) {
    const auto number =
        size.evaluate([&](const std::string& symbol) -> std::optional<std::int64_t> {
          const auto found = places.find(symbol);
          if (found == places.end()) return std::nullopt;
          const c10::IValue given = s[0].toListRef()[found->second.first];
          return given.isTensor() ? given.toTensor().size(found->second.second) : given.toInt();
        });
    if (!number) throw Error({.message = concat("no input tells the size ", size.text())});
    s = {*number};
  };
}

}  // namespace

Kernel stage_kernel(const Graph& graph, NodeId node) {
  const std::string& op = graph.op(node).name;
  if (op == "control.micro_batch") return micro_batch;
  if (op == "sym.evaluate") return evaluation(graph, node);
  if (op == "comm.send") return send;
  return op == "comm.receive" ? receive : Kernel();
}

}  // namespace regraft::impl::runtime
