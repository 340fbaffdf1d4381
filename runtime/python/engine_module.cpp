// regraft._engine: loading rules, and reading, rewriting and inspecting graphs. It needs no
// PyTorch.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "binding.hpp"
#include "ir/text.hpp"
#include "rewrite/refusal.hpp"
#include "rewrite/rewrite.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/graph_printer.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::python {
namespace {

namespace py = pybind11;

/// Terms become the classes of regraft._terms, and unknown becomes `...`.
py::object to_python(const Graph& graph, const Term& term) {
  const auto make = [](const char* name, const auto&... fields) {
    return py::module_::import("regraft._terms").attr(name)(fields...);
  };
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
  if (const auto* flag = term.get<bool>()) return py::bool_(*flag);
  if (const auto* whole = term.get<std::int64_t>()) return py::int_(*whole);
  if (const auto* real = term.get<double>()) return py::float_(*real);
  if (const auto* text = term.get<std::string>()) return py::str(*text);
  if (term.is<Unknown>()) return py::ellipsis();
  return py::none();
}

py::list nodes_of(const Module& module, const std::string& name) {
  const Graph* graph = module.find_graph(name);
  if (graph == nullptr) throw Error({.message = concat("there is no graph '", name, "'")});
  const py::object make_node = py::module_::import("regraft._terms").attr("Node");
  py::list nodes;
  for (const NodeId node : graph->nodes()) {
    py::dict tags;
    const Tags given = graph->tags(node);
    for (const Term& tag : given.entries())
      tags[py::str(Tags::name(tag))] = to_python(*graph, Tags::value(tag));
    nodes.append(make_node(graph->op(node).name, to_python(*graph, graph->arguments(node)),
                           to_python(*graph, result_list(*graph, node)), tags,
                           graph->in_backward(node)));
  }
  return nodes;
}

/// `ask(op, arguments)` gives the texts of the result types, None if it cannot tell, or a string
/// with the reason why the call is ill typed.
TypeOracle oracle_from(const py::object& ask) {
  if (ask.is_none()) return {};
  return
      [&ask](const Graph& graph, const Operator& op, const List& arguments) -> std::optional<List> {
        const py::object answer = ask(op.name, to_python(graph, arguments));
        if (answer.is_none()) return std::nullopt;
        if (py::isinstance<py::str>(answer))
          refuse(op.name, " rejects its arguments: ", answer.cast<std::string>());
        List types;
        for (const std::string& text : answer.cast<std::vector<std::string>>())
          types.push_back(parse_type(text));
        return types;
      };
}

class Rules {
 public:
  Rules(std::filesystem::path folder, std::vector<std::string> sets,
        std::map<std::string, std::string> options,
        std::function<std::string(std::string_view)> declare)
      : set_(load_rules(
            {std::move(folder), std::move(sets), std::move(options), std::move(declare)})) {}

  Module read_text(std::string name, std::string bytes) const {
    Sources sources;
    return read_module(sources, sources.add(std::move(name), std::move(bytes)), set_->dialects);
  }

  py::tuple apply(Module& module, const Module* layout, const py::object& oracle) const {
    const Report report = rewrite(
        module, *set_, {layout != nullptr ? layout->graphs.data() : nullptr, oracle_from(oracle)});
    std::vector<std::string> refusals;
    refusals.reserve(report.refusals.size());
    for (const Diagnostic& note : report.refusals) refusals.push_back(render(note));
    return py::make_tuple(report.fired, refusals);
  }

  std::vector<std::string> rules_at(std::string_view stage) const {
    std::vector<std::string> names;
    for (const Pass& pass : set_->passes) {
      if (to_string(pass.stage()) != stage) continue;
      for (const Rule* rule : pass.rules()) names.push_back(rule->name);
    }
    return names;
  }

  std::string warnings() const { return join(set_->warnings, "\n", render); }

  bool is_standard(std::string_view name) const {
    const Operator* op = set_->dialects->find_operator(name);
    return op != nullptr && op->standard;
  }

 private:
  std::shared_ptr<const RuleSet> set_;
};

std::vector<std::string> graph_names(const Module& module) {
  std::vector<std::string> names;
  names.reserve(module.graphs.size());
  for (const Graph& graph : module.graphs) names.push_back(graph.header().name);
  return names;
}

}  // namespace
}  // namespace regraft::python

PYBIND11_MODULE(_engine, module) {
  using namespace regraft;
  using namespace regraft::python;
  translate_errors();

  py::class_<Module>(module, "Module")
      .def("text", [](const Module& self) { return print(self); })
      .def("graphs", graph_names)
      .def("nodes", nodes_of);

  py::class_<Rules>(module, "Rules")
      .def(py::init<std::filesystem::path, std::vector<std::string>,
                    std::map<std::string, std::string>,
                    std::function<std::string(std::string_view)>>())
      .def("read", &Rules::read_text)
      .def("rewrite", &Rules::apply)
      .def("warnings", &Rules::warnings)
      .def("rules_at", &Rules::rules_at)
      .def("is_standard", &Rules::is_standard);
}
