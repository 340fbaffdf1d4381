#include "building.hpp"

#include <pybind11/stl.h>

#include "ir/text.hpp"
#include "rewrite/module_builder.hpp"
#include "terms.hpp"

namespace regraft::impl::python {
namespace {

namespace py = pybind11;

Graph::Header make_header(std::string name, const std::optional<std::string>& stage, bool exact) {
  if (stage && !find_stage(*stage)) {
    throw Error({.message = concat("unknown stage '", printable(*stage), "'"),
                 .hint = "the stages are " + join(kStageNames)});
  }
  return {std::move(name), stage ? find_stage(*stage) : std::nullopt, exact};
}

void add(ModuleBuilder& builder, std::string op, const py::list& arguments, const py::dict& named,
         const std::optional<py::list>& types, std::vector<std::string> names,
         const py::dict& tags) {
  const Graph& graph = *builder.graph();
  const auto by_name = [&graph](const py::dict& given) {
    std::map<std::string, Term> all;
    for (const auto& [name, term] : given) all[py::str(name)] = from_python(graph, term);
    return all;
  };
  builder.add({std::move(op), from_python(graph, arguments).as<List>(), by_name(named),
               types ? std::optional(from_python(graph, *types).as<List>()) : std::nullopt,
               std::move(names), by_name(tags)});
}

}  // namespace

void bind_building(py::module_& module) {
  py::class_<Graph::Header>(module, "Header").def(py::init(&make_header));
  py::class_<ModuleBuilder>(module, "Builder")
      .def("declare", &ModuleBuilder::declare)
      .def("add", add)
      .def("last",
           [](const ModuleBuilder& self) {
             return node_to_python(*self.graph(), self.graph()->last());
           })
      .def("gives_one_result",
           [](const ModuleBuilder& self, const std::string& name) {
             const Operator* op = self.dialects().find_operator(name);
             return op == nullptr || (op->results.size() == 1 && !op->variadic());
           })
      .def("next_graph", &ModuleBuilder::next_graph)
      .def("finish", &ModuleBuilder::finish);
}

}  // namespace regraft::impl::python
