#include "edit/oracle.hpp"

#include <boost/unordered/unordered_flat_map.hpp>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {

Module excerpt(const Graph& graph, const Operator& op, const List& arguments, const List& types,
               std::shared_ptr<const Dialects> dialects,
               const std::function<Term(ValueId)>& elements) {
  Module module{std::move(dialects)};
  Graph& own = module.graphs.emplace_back(
      Graph::Header{.name = "call", .exact_strides = graph.header().exact_strides});
  const auto add = [&](const Operator& made, const List& given, const List& results) {
    const NodeId node = own.insert(made, given, results);
    for (const ValueId value : own.results(node)) own.set_name(value, concat("v", value.index));
    return node;
  };
  boost::unordered_flat_map<ValueId, ValueId> copies;
  const auto copy_of = [&](ValueId value) {
    ValueId& copy = copies[value];
    if (copy) return copy;
    const Term held = elements(value);
    const Operator& leaf =
        module.dialects->structural(held.is<List>() ? Role::constant : Role::input);
    return copy = own.result(add(leaf, List(held.is<List>() ? 1 : 0, held), {graph.type(value)}));
  };
  const NodeId call = add(op, with_values_replaced(arguments, copy_of).as<List>(), types);
  const NodeId end =
      add(module.dialects->structural(Role::output), List(1, result_list(own, call)), {});
  own.set_tags(end, graph.tags(output_of(graph)));
  return module;
}

Module untyped_excerpt(const Graph& graph, const Operator& op, const List& arguments,
                       std::shared_ptr<const Dialects> dialects) {
  const auto held = [&graph](ValueId value) {
    const NodeId node = graph.definition(value);
    return graph.op(node).role == Role::constant ? graph.argument(node, 0) : Unknown();
  };
  return excerpt(graph, op, arguments, List(op.results.size(), Unknown()), std::move(dialects),
                 held);
}

}  // namespace regraft::impl
