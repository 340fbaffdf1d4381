#include "syntax/graph_printer.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>
#include <vector>

#include "ir/text.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kLongLine = 160;  // bytes

/// The declarations that a module's text needs: its own in their order, and then the others in
/// the alphabet's, so that no node's place decides where one stands.
class Needed {
 public:
  explicit Needed(const Module& module) : dialects_(*module.dialects) {
    for (const WordDeclaration* word : module.words) add(word);
    for (const Operator* op : module.operators) add(*op);
    const auto own_words = std::ssize(words_);
    const auto own_operators = std::ssize(operators_);
    for (const Graph& graph : module.graphs) {
      for (const NodeId node : graph.nodes()) add(graph, node);
    }
    std::sort(words_.begin() + own_words, words_.end());
    std::sort(operators_.begin() + own_operators, operators_.end());
  }

  std::string text() const { return join(words_, "") + join(operators_, ""); }

 private:
  void add(const Graph& graph, NodeId node) {
    add(graph.op(node));
    for (const Term& argument : graph.arguments(node)) add(argument);
    for (const ValueId value : graph.results(node)) {
      const Term& type = graph.type(value);
      if (seen_.insert(&type).second) add(type);
    }
  }

  void add(const Operator& op) {
    if (op.standard || !seen_.insert(&op).second) return;
    for (const Parameter& parameter : op.parameters) add(parameter.kind);
    for (const Kind& result : op.results) add(result);
    operators_.push_back(concat("op ", to_string(op), "\n"));
  }

  void add(const Kind& kind) {
    add(Term(kind.base));
    for (const std::string& name : dialects_.word_names()) {
      const WordDeclaration* word = dialects_.find_word(name);
      if (word->kind == kind.base.name) add(word);
    }
  }

  void add(const Term& term) {
    if (const auto* items = term.get<List>()) {
      for (const Term& item : *items) add(item);
    } else if (const auto* word = term.get<Word>()) {
      add(dialects_.find_word(word->name));
      for (const Term& parameter : word->parameters) add(parameter);
    } else if (const auto* tensor = term.get<TensorType>()) {
      add(dialects_.find_word(tensor->dtype));
      add(dialects_.find_word(tensor->device));
    }
  }

  void add(const WordDeclaration* word) {
    if (word == nullptr || word->standard || !seen_.insert(word).second) return;
    words_.push_back(to_string(*word) + "\n");
  }

  const Dialects& dialects_;
  boost::unordered_flat_set<const void*> seen_;
  std::vector<std::string> words_, operators_;
};

/// An argument that equals its default is left out, and those after it go by name.
void print_call(std::string& out, const Graph& graph, NodeId node, const ValueNamer& namer) {
  const Operator& op = graph.op(node);
  out += '(';
  bool by_name = false;
  for (std::size_t i = 0; i < op.parameters.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    const Term argument = graph.argument(node, i);
    const bool omitted = parameter.fallback == argument;
    by_name = by_name || omitted || parameter.keyword_only;
    if (omitted) continue;
    if (out.back() != '(') out += ", ";
    if (by_name) out += parameter.name + '=';
    print(out, argument, namer);
  }
  out += ')';
}

void print_node(std::string& out, const Graph& graph, NodeId node, const ValueNamer& namer) {
  const Operator& op = graph.op(node);
  const auto print_each = [&](const auto& terms, std::string_view lead, std::string_view between) {
    for (const Term& term : terms) {
      out += std::exchange(lead, between);
      print(out, term, namer);
    }
  };
  print_each(graph.results(node) | std::views::transform([](ValueId v) { return Term(v); }), "",
             ", ");
  if (graph.result_count(node) > 0) out += " = ";
  out += op.name;
  switch (op.role) {
    case Role::call: print_call(out, graph, node, namer); break;
    case Role::boundary: out += ':'; break;
    case Role::output: print_each(graph.argument(node, 0).as<List>(), " ", ", "); break;
    default: print_each(graph.arguments(node), " ", " = ");
  }
  const auto type_of = [&graph](ValueId value) -> const Term& { return graph.type(value); };
  print_each(graph.results(node) | std::views::transform(type_of), " : ", ", ");
}

void print_tags(std::string& out, const Tags& tags) {
  if (tags.entries().empty()) return;
  out += " {";
  out += join(tags.entries(), ", ", [](const Term& tag) {
    const Term& value = Tags::value(tag);
    return value == Term(true) ? Tags::name(tag) : concat(Tags::name(tag), "=", to_string(value));
  });
  out += '}';
}

void print_graph(std::string& out, const Graph& graph) {
  const Graph::Header& header = graph.header();
  std::vector<std::string> properties;
  if (header.stage) properties.push_back(concat("stage=", to_string(*header.stage)));
  if (header.exact_strides) properties.emplace_back("strides=exact");
  out +=
      concat("graph ", header.name, properties.empty() ? "" : "(" + join(properties) + ")", " {\n");
  const ValueNamer namer = graph.namer();
  for (const NodeId node : graph.nodes()) {
    if (node != graph.boundary()) out += "  ";
    print_node(out, graph, node, namer);
    print_tags(out, graph.tags(node));
    out += '\n';
  }
  out += "}\n";
}

}  // namespace

std::string print(const Module& module) {
  std::string out = concat("regraft ", kGraphFormat, "\n", Needed(module).text());
  // Growing would copy the text and so double the peak. Pages that stay untouched cost nothing.
  std::size_t nodes = 0;
  for (const Graph& graph : module.graphs) nodes += graph.size();
  out.reserve(out.size() + (nodes * kLongLine));
  for (const Graph& graph : module.graphs) print_graph(out, graph);
  return out;
}

std::string print(const Graph& graph, NodeId node) {
  std::string out;
  print_node(out, graph, node, graph.namer());
  return out;
}

std::string print(const Tags& tags) {
  std::string out;
  print_tags(out, tags);
  return out;
}

}  // namespace regraft::impl
