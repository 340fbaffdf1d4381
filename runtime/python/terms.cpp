#include "terms.hpp"

#include <pybind11/stl.h>

namespace regraft::impl::python {
namespace {

namespace py = pybind11;

py::object make(const char* name, const auto&... fields) {
  return py::module_::import("regraft._ir.terms").attr(name)(fields...);
}

}  // namespace

py::object to_python(const Graph& graph, const Term& term) {
  if (const auto* items = term.get<List>()) {
    py::list all;
    for (const Term& item : *items) all.append(to_python(graph, item));
    return all;
  }
  if (const auto* value = term.get<ValueId>()) {
    return make("Value", graph.name(*value), to_python(graph, graph.type(*value)));
  }
  if (const auto* type = term.get<TensorType>()) {
    return make("TensorType", type->dtype, to_python(graph, type->shape), type->device,
                to_python(graph, type->strides));
  }
  if (const auto* word = term.get<Word>())
    return make("Word", word->name, to_python(graph, word->parameters));
  if (const auto* size = term.get<Size>()) return make("Size", size->text());
  if (const auto* name = term.get<GraphName>()) return make("GraphName", name->name);
  if (const auto* node = term.get<NodeId>()) return node_to_python(graph, *node);
  if (const auto* use = term.get<UseId>()) return node_to_python(graph, graph.user(*use));
  if (const auto* flag = term.get<bool>()) return py::bool_(*flag);
  if (const auto* whole = term.get<std::int64_t>()) return py::int_(*whole);
  if (const auto* real = term.get<double>()) return py::float_(*real);
  if (const auto* text = term.get<std::string>()) return py::str(*text);
  if (term.is<Unknown>()) return py::ellipsis();
  return py::none();
}

py::object node_to_python(const Graph& graph, NodeId node) {
  py::dict tags;
  const Tags given = graph.tags(node);
  for (const Term& tag : given.entries())
    tags[py::str(Tags::name(tag))] = to_python(graph, Tags::value(tag));
  return make("Node", graph.op(node).name, to_python(graph, graph.arguments(node)),
              to_python(graph, result_list(graph, node)), tags, graph.in_backward(node));
}

}  // namespace regraft::impl::python
