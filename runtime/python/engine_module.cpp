// regraft._engine: loading rules, and reading, rewriting and inspecting graphs. It needs no
// PyTorch.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "binding.hpp"
#include "building.hpp"
#include "edit/refusal.hpp"
#include "ir/text.hpp"
#include "outline.hpp"
#include "planning.hpp"
#include "rewrite/module_builder.hpp"
#include "rewrite/step_planner.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/graph_printer.hpp"
#include "syntax/graph_reader.hpp"
#include "terms.hpp"
#include "tools/plan.hpp"
#include "tools/probe.hpp"

namespace regraft::impl::python {
namespace {

namespace py = pybind11;

const Graph& graph_named(const Module& module, const std::string& name) {
  const Graph* graph = module.find_graph(name);
  if (graph == nullptr) throw Error({.message = concat("there is no graph '", name, "'")});
  return *graph;
}

/// Only those of `ops`, if that names any.
py::list nodes_of(const Module& module, const std::string& name,
                  const std::vector<std::string>& ops) {
  const Graph& graph = graph_named(module, name);
  py::list nodes;
  for (const NodeId node : graph.nodes()) {
    if (ops.empty() || std::ranges::count(ops, graph.op(node).name) > 0)
      nodes.append(node_to_python(graph, node));
  }
  return nodes;
}

std::vector<std::string> lines_of(const Module& module, const std::string& name) {
  const Graph& graph = graph_named(module, name);
  std::vector<std::string> lines;
  for (const NodeId node : graph.nodes())
    lines.push_back(print(graph, node) + print(graph.tags(node)));
  return lines;
}

/// Takes a `regraft._fx.derivatives.Derivatives`.
std::optional<Differentiation> differentiation_from(const py::object& host) {
  if (host.is_none()) return std::nullopt;
  const auto receivers = [&host](const Graph& graph, ValueId value) {
    const py::object call = node_to_python(graph, graph.definition(value));
    return host.attr("receivers")(call, graph.result_index(value)).cast<std::vector<std::size_t>>();
  };
  return Differentiation{host.attr("learned").cast<decltype(Differentiation::learned)>(),
                         receivers};
}

/// Takes code that is given a `Module`, and gives the texts of its outputs' types, or why its call
/// is wrong, or None. It is asked as the command asks its host.
Oracle last_resort(const py::object& ask, const std::shared_ptr<const Dialects>& dialects) {
  const auto types = [ask, dialects](const Graph& graph, const Operator& op,
                                     const List& arguments) -> std::optional<List> {
    if (std::ranges::any_of(arguments, &Term::is<GraphName>)) return std::nullopt;
    const py::object answer = ask(untyped_excerpt(graph, op, arguments, dialects));
    if (answer.is_none()) return std::nullopt;
    if (py::isinstance<py::str>(answer))
      refuse(op.name, " rejects its arguments: ", answer.cast<std::string>());
    List all;
    for (const auto& text : answer.cast<std::vector<std::string>>())
      all.push_back(parse_type(text));
    return all;
  };
  return {.types = types, .is_last_resort = true};
}

/// By name, each as its arity and code that takes a list and gives a term.
using Natives = std::map<std::string, std::pair<std::size_t, py::function>>;

std::map<std::string, Function> functions_from(const Natives& natives) {
  std::map<std::string, Function> all;
  for (const auto& [name, given] : natives) {
    const auto native = [name, code = given.second](const Call& call) {
      const List arguments(call.arguments().begin(), call.arguments().end());
      const py::object result = code(to_python(call.graph(), arguments));
      try {
        return from_python(Graph({}), result);
      } catch (const py::type_error& error) {
        throw py::type_error(concat("in the result of '", name, "', ", error.what()));
      }
    };
    all[name] = {.arity = given.first, .inspects = true, .native = native};
  }
  return all;
}

class Rules {
 public:
  Rules(std::filesystem::path folder, std::vector<std::string> sets,
        std::map<std::string, std::string> options,
        std::function<std::string(std::string_view)> declare,
        std::map<std::string, std::string> texts, const Natives& natives, bool standard_dialects)
      : set_(load_rules({std::move(folder), std::move(sets), std::move(options), std::move(declare),
                         std::move(texts), functions_from(natives), standard_dialects})) {}

  Module read_text(std::string name, std::string bytes) const {
    Sources sources;
    return read_module(sources, sources.add(std::move(name), std::move(bytes)), set_->dialects);
  }

  py::tuple apply(Module& module, const Module* layout, const py::object& oracle,
                  const Conditions& conditions, const py::object& derivatives) const {
    RewriteSettings settings{layout != nullptr ? &layout->graphs.front() : nullptr,
                             oracle_from(oracle), conditions};
    settings.differentiation = differentiation_from(derivatives);
    const Report report = rewrite(module, *set_, settings);
    std::vector<std::string> refusals;
    refusals.reserve(report.refusals.size());
    for (const Diagnostic& note : report.refusals) refusals.push_back(render(note));
    return py::make_tuple(report.fired, refusals);
  }

  /// Gives a rewritten copy, the counts of the firings and the notes. An interrupt ends it.
  py::tuple rewritten(const Module& given, const py::object& oracle, const py::object& observer,
                      const py::object& derivatives, const py::object& evaluator) const {
    Module module = given.copy();
    RewriteSettings settings{.oracle = oracle_from(oracle)};
    settings.differentiation = differentiation_from(derivatives);
    if (!evaluator.is_none()) settings.oracle.evaluate = evaluator_from(evaluator);
    settings.poll = [] {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    };
    std::map<const Rule*, Diagnostic> places;
    const auto tell = [&](const Record& record) {
      const auto [place, is_new] = places.try_emplace(record.rule);
      if (is_new) place->second = set_->sources.diagnose({record.rule->where, ""});
      py::list matched, made;
      for (const NodeId node : record.matched)
        matched.append(node_to_python(*record.root.graph, node));
      for (const auto& [edit, at] : record.changes) {
        if (edit == Record::Edit::made) made.append(node_to_python(*at.graph, at.node));
      }
      observer(record.rule->name, place->second.file, place->second.line, matched, made);
    };
    if (!observer.is_none()) settings.on_firing = tell;
    Report report = rewrite(module, *set_, settings);
    std::ranges::move(report.refusals, std::back_inserter(report.skipped));
    return py::make_tuple(std::move(module), report.fired, to_python(report.skipped));
  }

  /// Gives each firing as its rule's number, its graph and its root, and then the first refusal.
  py::tuple trace(Module& module, const py::object& oracle, std::optional<std::size_t> limit,
                  std::optional<std::size_t> only, const py::object& evaluator,
                  const py::object& typer) const {
    RewriteSettings settings{.oracle = oracle_from(oracle)};
    if (!typer.is_none()) settings.oracle = last_resort(typer, set_->dialects);
    if (!evaluator.is_none()) settings.oracle.evaluate = evaluator_from(evaluator);
    settings.max_firings = limit.value_or(settings.max_firings);
    if (only)
      settings.disabled = [wanted = &set_->rules.at(*only)](const Rule& rule) {
        return &rule != wanted;
      };
    py::list firings;
    settings.on_firing = [&](const Record& record) {
      const auto rule =
          std::ranges::find(set_->rules, record.rule, [](const Rule& r) { return &r; });
      firings.append(py::make_tuple(rule - set_->rules.begin(), record.root.graph->header().name,
                                    record.root_name));
    };
    const Report report = rewrite(module, *set_, settings);
    return py::make_tuple(firings, report.refusals.empty() ? "" : report.refusals[0].message);
  }

  /// How far the rule gets in the module's first graph, and the part of it that then fails.
  std::pair<std::size_t, std::string> nearest_miss(Module& module, std::size_t rule) const {
    const Oracle no_oracle;
    const Conditions conditions;
    Workspaces workspaces(module, set_->formulas, no_oracle, conditions);
    Workspace& workspace = workspaces.all[0];
    Probe probe(set_->rules.at(rule), workspace);
    std::pair<std::size_t, std::string> nearest;
    for (const NodeId node : workspace.graph.nodes()) {
      const auto miss = probe.miss(node);
      if (miss && !miss->remote)
        nearest = std::max(nearest, {miss->progress, std::string(miss->where)});
    }
    return nearest;
  }

  std::optional<Footprint> footprint_of(Module& module, const Conditions& conditions) const {
    return footprint(module, *set_, conditions);
  }

  Plan plan(const std::vector<std::pair<Module*, Conditions>>& calls, std::int64_t resident) const {
    return make_plan(calls, *set_, resident);
  }

  std::unique_ptr<ModuleBuilder> builder(const Graph::Header& first) const {
    return std::make_unique<ModuleBuilder>(set_, first);
  }

  StepPlanner step_planner(const Module& whole, const Module& own) const {
    return {set_, whole.copy(), own.copy()};
  }

  /// For each node of the module's last graph, its name in a profile, if it is a call.
  std::vector<std::string> signatures(const Module& module, const Conditions& conditions) const {
    const CostModel cost_model(set_->formulas, module, conditions);
    const Graph& graph = module.graphs.back();
    std::vector<std::string> all;
    for (const NodeId node : graph.nodes())
      all.push_back(graph.op(node).role == Role::call ? cost_model.signature(graph, node) : "");
    return all;
  }

  py::list outlines() const {
    py::list all;
    for (std::size_t i = 0; i < set_->rules.size(); ++i) all.append(outline(*set_, i));
    return all;
  }

  py::dict options() const {
    py::dict all;
    for (const auto& [name, value] : set_->options)
      all[py::str(name)] = to_python(Graph({}), value);
    return all;
  }

  std::vector<std::string> rules_at(std::string_view stage) const {
    std::vector<std::string> names;
    for (const Pass& pass : set_->passes) {
      if (to_string(pass.stage()) != stage) continue;
      for (const Rule* rule : pass.rules()) names.push_back(rule->name);
    }
    return names;
  }

  bool heeds_effort() const { return set_->heeds_effort(); }

  py::tuple warnings() const { return to_python(set_->warnings); }
  py::bytes contents() const { return set_->sources.contents(); }

  /// The name, kind, default and whether it goes by name of each parameter; the results' kinds.
  py::object declaration(std::string_view name) const {
    const Operator* op = set_->dialects->find_operator(name);
    if (op == nullptr) return py::none();
    py::list parameters, results;
    for (const Parameter& each : op->parameters) {
      parameters.append(py::make_tuple(each.name, to_string(each.kind),
                                       to_python(Graph({}), each.fallback.value_or(Unknown())),
                                       each.keyword_only));
    }
    for (const Kind& kind : op->results) results.append(to_string(kind));
    return py::make_tuple(parameters, results);
  }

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
}  // namespace regraft::impl::python

PYBIND11_MODULE(_engine, module) {
  using namespace regraft::impl;
  using namespace regraft::impl::python;
  translate_errors();
  module.attr("VERSION") = REGRAFT_VERSION;

  module.def("find_declaration", [](std::string name, std::string bytes, std::string_view op) {
    Sources sources;
    return find_declaration(sources, sources.add(std::move(name), std::move(bytes)), op);
  });

  bind_terms(module);
  bind_building(module);
  bind_planning(module);
  py::class_<Module>(module, "Module")
      .def("text", [](const Module& self) { return print(self); })
      .def("copy", &Module::copy)
      .def("graphs", graph_names)
      .def("nodes", nodes_of, py::arg("graph"), py::arg("ops") = std::vector<std::string>())
      .def("lines", lines_of);

  py::class_<Rules>(module, "Rules")
      .def(
          py::init<std::filesystem::path, std::vector<std::string>,
                   std::map<std::string, std::string>, std::function<std::string(std::string_view)>,
                   std::map<std::string, std::string>, const Natives&, bool>())
      .def("read", &Rules::read_text)
      .def("rewrite", &Rules::apply, py::arg("module"), py::arg("layout"), py::arg("oracle"),
           py::arg("conditions") = Conditions(), py::arg("derivatives") = py::none())
      .def("rewritten", &Rules::rewritten, py::arg("module"), py::arg("oracle"),
           py::arg("observer"), py::arg("derivatives") = py::none(),
           py::arg("evaluator") = py::none())
      .def("contents", &Rules::contents)
      .def("footprint", &Rules::footprint_of)
      .def("plan", &Rules::plan)
      .def("signatures", &Rules::signatures)
      .def("trace", &Rules::trace, py::arg("module"), py::arg("oracle"), py::arg("limit"),
           py::arg("only"), py::arg("evaluator") = py::none(), py::arg("typer") = py::none())
      .def("nearest_miss", &Rules::nearest_miss)
      .def("outlines", &Rules::outlines)
      .def("options", &Rules::options)
      .def("heeds_effort", &Rules::heeds_effort)
      .def("builder", &Rules::builder)
      .def("step_planner", &Rules::step_planner)
      .def("warnings", &Rules::warnings)
      .def("rules_at", &Rules::rules_at)
      .def("declaration", &Rules::declaration)
      .def("is_standard", &Rules::is_standard);
}
