#include "streams/stream_program.hpp"

#include <algorithm>

#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::runtime {
namespace {

bool only_copied(const Graph& graph, ValueId value) {
  return std::ranges::all_of(graph.uses(value), [&graph](UseId use) {
    const NodeId user = graph.user(use);
    const Traits& traits = graph.op(user).traits;
    return traits.waits ? only_copied(graph, graph.result(user))
                        : traits.releases || host_side(graph, user);
  });
}

}  // namespace

std::optional<StreamRole> transfer_role(const Operator& op) {
  if (!op.traits.async || !op.name.starts_with("comm.")) return std::nullopt;
  if (!op.traits.collective) return StreamRole::copy;
  if (!op.traits.pure) return StreamRole::pipe;
  if (!op.traits.reduces) return StreamRole::gather;
  return op.traits.scatters ? StreamRole::reduce : StreamRole::sum;
}

ValueId buffer_of(const Graph& graph, ValueId value) {
  while (const UseId shared = aliased_use(graph, value)) value = graph.value(shared);
  return value;
}

ValueId host_side(const Graph& graph, NodeId node) {
  if (transfer_role(graph.op(node)) != StreamRole::copy) return {};
  const auto on_host = [&graph](ValueId value) {
    const auto* tensor = graph.type(value).get<TensorType>();
    return tensor != nullptr && tensor->device == "cpu";
  };
  if (!graph.holds_value(graph.slot(node, 0))) return {};
  const ValueId source = graph.value(graph.slot(node, 0));
  const ValueId target = graph.result(node);
  if (on_host(source) == on_host(target)) return {};
  return on_host(source) ? source : target;
}

bool copy_stream_owns(const Graph& graph, ValueId value) {
  const ValueId buffer = buffer_of(graph, value);
  return host_side(graph, graph.definition(buffer)) && only_copied(graph, buffer);
}

std::vector<ValueId> saved_values(const Graph& graph) {
  std::vector<ValueId> saved;
  const auto late = [&graph](UseId use) { return graph.in_backward(graph.user(use)); };
  for (const NodeId node : graph.nodes()) {
    if (node == graph.boundary()) break;
    for (const ValueId value : graph.results(node)) {
      if (std::ranges::any_of(graph.uses(value), late)) saved.push_back(value);
    }
  }
  return saved;
}

std::string to_string(const Graph& graph, const StreamStep& step) {
  switch (step.kind) {
    case StreamStep::Kind::run: return print(graph, step.node);
    case StreamStep::Kind::send: return "send " + describe(graph, step.node);
    case StreamStep::Kind::retire: return "retire " + describe(graph, step.node);
    case StreamStep::Kind::record: return concat("record e", step.event);
    case StreamStep::Kind::wait: return concat("wait e", step.event);
    case StreamStep::Kind::block: return concat("block the host until e", step.event);
    case StreamStep::Kind::drop: return concat("drop %", graph.name(step.value));
    case StreamStep::Kind::free: return concat("free %", graph.name(step.value));
  }
  return {};
}

std::string to_string(const Graph& graph, const StreamProgram& program) {
  constexpr std::size_t kColumn = 9;
  std::string text = program.backward ? "backward:\n" : "forward:\n";
  for (const StreamStep& step : program.steps) {
    const std::string_view role = name_of(step.role);
    text +=
        concat("  ", role, std::string(kColumn - role.size(), ' '), to_string(graph, step), "\n");
  }
  return text;
}

}  // namespace regraft::impl::runtime
