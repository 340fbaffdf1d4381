#include "rewrite/module_builder.hpp"

#include <algorithm>
#include <utility>

#include "edit/editor.hpp"
#include "edit/refusal.hpp"
#include "ir/kinds.hpp"
#include "ir/partial_types.hpp"
#include "ir/text.hpp"
#include "ir/verifier.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl {
namespace {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error({.message = concat(parts...)});
}

void require_name(const std::string& name, bool (*is_one)(std::string_view), std::string_view of) {
  if (!is_utf8(name) || !is_one(name)) fail("'", printable(name), "' cannot be the name of ", of);
}

/// Gives the engine's many kinds of complaint as the one that hosts know.
auto reporting(const Sources& sources, const auto& step) {
  try {
    return step();
  } catch (const Fault& fault) {
    throw Error(sources.diagnose(fault));
  } catch (const CallError& error) {
    throw Error({error.what(), error.hint});
  } catch (const Refusal& refusal) {
    fail(refusal.what());
  } catch (const ArithmeticError& error) {
    fail("in a size of the graph, ", error.what());
  }
}

}  // namespace

/// Adds checked nodes to the one graph of a module. `earlier` holds those that it may name.
class ModuleBuilder::Draft {
 public:
  Draft(const RuleSet& rules, const Module& earlier, Graph::Header header)
      : earlier_(earlier),
        module_(start(earlier, std::move(header))),
        graph_(module_->graphs[0]),
        workspaces_(*module_, rules.formulas, oracle_, conditions_) {}

  std::shared_ptr<const Graph> graph() const { return {module_, &graph_}; }

  NodeId add(const NewNode& given) {
    const Operator& op = find_operator(given.op);
    List arguments = bind(op, given);
    const Tags tags = read_tags(given.tags);
    for (const std::string& name : given.names) require_name(name, is_value_name, "a value");
    editor_.begin({});
    try {
      const NodeId node = given.types ? insert_typed(op, arguments, *given.types, tags)
                                      : editor_.build(op, arguments, nullptr, {}, tags);
      if (!node) fail("nothing tells the type that ", op.name, " gives, so it must be given");
      name_results(node, given.names);
      return node;
    } catch (...) {
      editor_.roll_back();
      throw;
    }
  }

  /// A copy, as the host's handles still point to the draft.
  Graph verified() const {
    if (const auto fault = verify(graph_, *module_->dialects))
      fail(fault->message, fault->node ? concat(", at: ", print(graph_, fault->node)) : "");
    return Graph(graph_);
  }

 private:
  static std::shared_ptr<Module> start(const Module& earlier, Graph::Header header) {
    require_name(header.name, is_name, "a graph");
    auto module = std::make_shared<Module>(Module{earlier.dialects});
    module->graphs.emplace_back(std::move(header));
    return module;
  }

  const Operator& find_operator(const std::string& name) const {
    if (const Operator* op = module_->dialects->find_operator(name)) return *op;
    const Fault fault = unknown_operator(*module_->dialects, name);
    throw Error({fault.what(), fault.hint});
  }

  List bind(const Operator& op, const NewNode& node) const {
    std::vector<std::string_view> labels(node.arguments.size());
    List given = node.arguments;
    for (const auto& [label, term] : node.named) {
      labels.emplace_back(label);
      given.push_back(term);
    }
    List arguments;
    for (const auto index : bind_arguments(op, labels)) {
      const Parameter& parameter = op.parameters[arguments.size()];
      arguments.push_back(index ? normalized(parameter.kind, given[*index])
                                : parameter.fallback.value_or(Term()));
      require_known_graphs(arguments.back(), &earlier_);
    }
    if (op.role == Role::grad && !std::ranges::all_of(arguments, &Term::is<ValueId>))
      fail("'grad' takes two values");
    return arguments;
  }

  Tags read_tags(const std::map<std::string, Term>& given) const {
    if (given.size() > Tags::kMost) fail("a node has at most ", Tags::kMost, " tags");
    Tags tags;
    for (const auto& [name, value] : given) {
      require_name(name, is_name, "a tag");
      if (!Tags::can_hold(value))
        fail("a tag holds literals, not ", to_string(value, graph_.namer()));
      tags = tags.with(name, value);
    }
    return tags;
  }

  NodeId insert_typed(const Operator& op, const List& arguments, const List& types,
                      const Tags& tags) {
    const Dialects& dialects = *module_->dialects;
    for (const Term& type : types) {
      if (const auto fault = type_fault(type, dialects)) fail(*fault);
    }
    const NodeId node = editor_.insert(op, arguments, types, {}, tags);
    if (const auto fault = verify_signature(graph_, node, dialects)) fail(fault->message);
    return node;
  }

  void name_results(NodeId node, const std::vector<std::string>& names) {
    for (const ValueId value : graph_.results(node)) {
      if (names.empty()) {
        naming_.name(value, "", {});
        continue;
      }
      const std::string& wanted = names[std::min(graph_.result_index(value), names.size() - 1)];
      std::string name = wanted;
      while (graph_.find_value(name)) name = concat(wanted, "_", ++repeats_[wanted] + 1);
      graph_.set_name(value, name);
    }
  }

  const Module& earlier_;
  std::shared_ptr<Module> module_;
  Graph& graph_;
  Oracle oracle_;
  Conditions conditions_;
  Workspaces workspaces_;
  Observations observations_;
  Editor editor_{workspaces_.all[0], observations_};
  Naming naming_{graph_};
  std::map<std::string, std::size_t> repeats_;
};

ModuleBuilder::ModuleBuilder(std::shared_ptr<const RuleSet> rules, Graph::Header first)
    : rules_(std::move(rules)),
      dialects_(std::make_shared<Dialects>(rules_->dialects)),
      done_{dialects_},
      draft_(std::make_unique<Draft>(*rules_, done_, std::move(first))) {}

ModuleBuilder::~ModuleBuilder() = default;

void ModuleBuilder::declare(std::string line) {
  Sources sources;
  const Where text = sources.add("<declaration>", std::move(line));
  reporting(sources, [&] {
    OuterLine parsed = parse_outer_line(text);
    auto* syntax = std::get_if<OperatorSyntax>(&parsed);
    if (syntax == nullptr) throw Fault(text, "expected the declaration of an operator");
    // What a loaded dialect says about an operator wins.
    if (dialects_->find_operator(syntax->op.name) != nullptr) syntax->op.traits = {};
    const Operator* op = &impl::declare(*dialects_, std::move(*syntax));
    if (std::ranges::count(done_.operators, op) == 0) done_.operators.push_back(op);
  });
}

NodeId ModuleBuilder::add(const NewNode& node) {
  return reporting(rules_->sources, [&] { return draft_->add(node); });
}

void ModuleBuilder::next_graph(Graph::Header header) {
  Graph graph = reporting(rules_->sources, [this] { return draft_->verified(); });
  if (header.name == graph.header().name || done_.find_graph(header.name) != nullptr)
    fail("there is already a graph named '", header.name, "'");
  draft_ = std::make_unique<Draft>(*rules_, done_, std::move(header));
  done_.graphs.push_back(std::move(graph));
}

Module ModuleBuilder::finish() const {
  Module module = done_.copy();
  module.graphs.push_back(reporting(rules_->sources, [this] { return draft_->verified(); }));
  number_unknown_sizes(module);
  return module;
}

std::shared_ptr<const Graph> ModuleBuilder::graph() const { return draft_->graph(); }

void require_known_graphs(const Term& term, const Module* module) {
  if (const auto* items = term.get<List>()) {
    for (const Term& item : *items) require_known_graphs(item, module);
  }
  const auto* body = term.get<GraphName>();
  if (body != nullptr && (module == nullptr || module->find_graph(body->name) == nullptr))
    fail("no graph named '", body->name, "' comes before this one");
}

}  // namespace regraft::impl
