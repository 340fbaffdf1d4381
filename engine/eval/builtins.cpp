#include "eval/builtins.hpp"

#include "eval/work_limit.hpp"
#include "ir/text.hpp"

namespace regraft::impl {

Misuse::Misuse(std::string_view wanted, const Term& given, const Graph& graph)
    : std::runtime_error(
          concat("expected ", wanted, ", but got ", to_string(given, graph.namer()))) {}

const List& Call::list(std::size_t index) const {
  if (!arguments_[index].is<List>()) throw Misuse("a list", arguments_[index], graph());
  return arguments_[index].as<List>();
}

const std::string& Call::text(std::size_t index) const {
  if (!arguments_[index].is<std::string>()) throw Misuse("a string", arguments_[index], graph());
  return arguments_[index].as<std::string>();
}

ValueId Call::value(std::size_t index) const {
  if (!arguments_[index].is<ValueId>()) throw Misuse("a value", arguments_[index], graph());
  return arguments_[index].as<ValueId>();
}

NodeId Call::node(std::size_t index) const {
  const NodeId found = node_of(graph(), arguments_[index]);
  if (!found) throw Misuse("a node, a value or a use", arguments_[index], graph());
  return found;
}

void Call::reads_sizes(const Term& argument) const {
  if (context_.observations == nullptr) return;
  if (const auto* value = argument.get<ValueId>()) context_.observations->sizes.push_back(*value);
  if (const auto* items = argument.get<List>()) {
    for (const Term& item : *items) reads_sizes(item);
  }
}

void Call::spend(std::size_t steps) const {
  if (context_.work_limit != nullptr) context_.work_limit->spend(steps);
}

Term known_size(const Graph& graph, const Term& term) {
  const auto* value = term.get<ValueId>();
  const auto* type = value != nullptr ? graph.type(*value).get<Word>() : nullptr;
  const bool sized = type != nullptr && type->name == "int" && type->parameters.size() == 1;
  return sized ? type->parameters[0] : term;
}

Term both(const Term& a, const Term& b) { return a == Term(true) || b == Term(false) ? b : a; }

Term either(const Term& a, const Term& b) { return a == Term(false) || b == Term(true) ? b : a; }

Term truth(const Graph& graph, const Term& term) {
  if (!term.is<bool>() && !term.is<Unknown>()) throw Misuse("true or false", term, graph);
  return term;
}

}  // namespace regraft::impl
