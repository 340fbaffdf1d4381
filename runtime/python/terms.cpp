#include "terms.hpp"

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/stl.h>

#include "binding.hpp"
#include "edit/refusal.hpp"
#include "ir/partial_types.hpp"
#include "ir/text.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/tokens.hpp"

namespace regraft::impl::python {
namespace {

namespace py = pybind11;

struct Classes {
  py::module_ terms = py::module_::import("regraft._ir.terms");
  py::module_ numbers = py::module_::import("numbers");
  py::object value = terms.attr("Value"), tensor = terms.attr("TensorType"),
             word = terms.attr("Word");
  py::object size = terms.attr("Size"), graph = terms.attr("GraphName"), node = terms.attr("Node");
  py::object unranked = terms.attr("UnrankedType");
  py::object integral = numbers.attr("Integral"), real = numbers.attr("Real");
};

const Classes& classes() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Classes> known;
  return known.call_once_and_store_result([] { return Classes(); }).get_stored();
}

[[noreturn]] void reject(py::handle given, std::string_view problem) {
  throw Error({.message = concat(py::repr(given).cast<std::string>(), " ", problem)});
}

/// As a file spells a word or a device, so perhaps with an index.
std::string word_of(py::handle given) {
  const auto name = py::str(given).cast<std::string>();
  const auto colon = std::min(name.find(':'), name.size());
  const bool index_fits = colon == name.size() ||
                          (colon + 1 < name.size() &&
                           name.find_first_not_of("0123456789", colon + 1) == std::string::npos);
  if (!is_name(name.substr(0, colon)) || !index_fits) reject(given, "is not a name");
  return name;
}

Term size_from(py::handle given) try {
  if (py::str(given).cast<std::string>() == "?") return Unknown();
  return parse_type(concat("int<", py::str(given).cast<std::string>(), ">"))
      .as<Word>()
      .parameters.at(0);
} catch (const Fault& fault) {
  reject(given, concat("is not a size: ", fault.what()));
}

class Reader {
 public:
  /// Without a graph, a value is only its name.
  explicit Reader(const Graph* graph) : graph_(graph) {}

  Term term(py::handle given, int depth) const {
    if (given.is_none()) return {};
    if (py::isinstance<py::bool_>(given)) return given.cast<bool>();
    if (py::isinstance<py::int_>(given)) return integer(given);
    if (py::isinstance<py::str>(given)) return py::str(given).cast<std::string>();
    if (py::isinstance<py::list>(given) || py::isinstance<py::tuple>(given))
      return items(given, depth);
    if (py::isinstance(given, known_.value)) return value(given.attr("name"));
    if (py::isinstance(given, known_.tensor)) return tensor(given, depth);
    if (py::isinstance(given, known_.unranked)) return unranked(word_of(given.attr("dtype")));
    if (py::isinstance(given, known_.word))
      return Word{word_of(given.attr("name")), items(given.attr("parameters"), depth)};
    if (py::isinstance(given, known_.size)) return size_from(given.attr("text"));
    if (py::isinstance(given, known_.graph)) return GraphName{word_of(given.attr("name"))};
    if (py::isinstance<py::ellipsis>(given)) return Unknown();
    if (py::isinstance(given, known_.integral)) return integer(given);
    if (py::isinstance(given, known_.real)) return given.cast<double>();
    throw py::type_error(py::repr(given).cast<std::string>() + " is not a term");
  }

 private:
  static std::int64_t integer(py::handle given) try {
    return given.cast<std::int64_t>();
  } catch (const py::cast_error&) {
    reject(given, "does not fit into an integer");
  }

  List items(py::handle given, int depth) const {
    if (depth >= kDeepestNesting)
      throw Error({.message = concat("a term is nested over ", kDeepestNesting, " deep")});
    List all;
    for (const py::handle item : given) all.push_back(term(item, depth + 1));
    return all;
  }

  Term value(py::handle name) const {
    if (graph_ == nullptr) return Word{"%" + py::str(name).cast<std::string>()};
    const ValueId found = graph_->find_value(py::str(name).cast<std::string>());
    if (!found) reject(name, "is no value of this graph");
    return found;
  }

  List sizes(py::handle given, int depth) const {
    List all = items(given, depth);
    const auto is_size = [](const Term& item) {
      return item.is<std::int64_t>() || item.is<Size>() || item.is<Unknown>();
    };
    if (!std::ranges::all_of(all, is_size)) reject(given, "is not a list of sizes");
    return all;
  }

  TensorType tensor(py::handle given, int depth) const {
    const py::object steps = given.attr("strides");
    const bool listed = !steps.is_none() && !py::isinstance<py::ellipsis>(steps);
    return {word_of(given.attr("dtype")), sizes(given.attr("shape"), depth),
            word_of(given.attr("device")), listed ? Term(sizes(steps, depth)) : term(steps, depth)};
  }

  const Graph* graph_;
  const Classes& known_ = classes();
};

py::object evaluate(const py::object& size, const py::object& symbols) {
  if (py::isinstance<py::int_>(size)) return size;
  const auto apply = [](const std::string& function, const py::object& a, const py::object& b) {
    if (function == "about") throw py::key_error("a size that depends on the data");
    const char* home = function == "min" || function == "max" ? "builtins" : "operator";
    return py::object(py::module_::import(home).attr(function.c_str())(a, b));
  };
  return size_of(size_from(size.attr("text")))
      .fold<py::object>(
          [](std::int64_t number) -> py::object { return py::int_(number); },
          [&](const std::string& name) -> py::object { return symbols[py::str(name)]; }, apply);
}

}  // namespace

void bind_terms(py::module_& module) {
  module.def("spell", [](py::handle term) { return to_string(Reader(nullptr).term(term, 0)); });
  module.def("evaluate", evaluate);
}

py::object to_python(const Graph& graph, const Term& term) {
  if (const auto* items = term.get<List>()) {
    py::list all;
    for (const Term& item : *items) all.append(to_python(graph, item));
    return all;
  }
  if (const auto* value = term.get<ValueId>()) {
    return classes().value(graph.name(*value), to_python(graph, graph.type(*value)));
  }
  if (const auto* type = term.get<TensorType>()) {
    return classes().tensor(type->dtype, to_python(graph, type->shape), type->device,
                            to_python(graph, type->strides));
  }
  if (const std::string* dtype = dtype_of(term)) return classes().unranked(*dtype);
  if (const auto* word = term.get<Word>())
    return classes().word(word->name, to_python(graph, word->parameters));
  if (const auto* size = term.get<Size>()) return classes().size(size->text());
  if (const auto* name = term.get<GraphName>()) return classes().graph(name->name);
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
  return classes().node(graph.op(node).name, to_python(graph, graph.arguments(node)),
                        to_python(graph, result_list(graph, node)), tags, graph.in_backward(node));
}

Term from_python(const Graph& graph, py::handle given) { return Reader(&graph).term(given, 0); }

decltype(Oracle::evaluate) evaluator_from(const py::object& run) {
  return [run](const Module& call) -> std::optional<List> {
    const Term outputs = from_python(Graph({}), run(call.copy()));
    if (outputs.is<None>()) return std::nullopt;
    if (!outputs.is<List>())
      throw py::type_error("an evaluator gives a list for each output, or None");
    return outputs.as<List>();
  };
}

Oracle oracle_from(const py::object& ask) {
  if (ask.is_none()) return {};
  const auto types = [ask](const Graph& graph, const Operator& op,
                           const List& arguments) -> std::optional<List> {
    const py::object answer = ask(op.name, to_python(graph, arguments));
    if (answer.is_none()) return std::nullopt;
    if (py::isinstance<py::str>(answer))
      refuse(op.name, " rejects its arguments: ", answer.cast<std::string>());
    return from_python(graph, answer).as<List>();
  };
  return {types,
          evaluator_from(py::module_::import("regraft._fx.evaluation").attr("evaluate_module"))};
}

}  // namespace regraft::impl::python
