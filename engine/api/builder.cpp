#include "regraft/builder.hpp"

#include <algorithm>
#include <utility>

#include "api/access.hpp"
#include "edit/editor.hpp"
#include "edit/refusal.hpp"
#include "ir/kinds.hpp"
#include "ir/verifier.hpp"
#include "rewrite/rule_set.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft {
namespace impl {
namespace {

/// Adds checked nodes to the one graph of a module. `earlier` holds those that it may name.
class Draft {
 public:
  Draft(const RuleSet& rules, const Module& earlier, const std::string& name)
      : earlier_(earlier),
        module_(start(earlier, name)),
        graph_(module_->graphs[0]),
        workspaces_(*module_, rules.formulas, oracle_, conditions_) {}

  regraft::Node add(const std::string& name, const std::vector<regraft::Term>& given,
                    const NodeOptions& options) {
    const Operator& op = find_operator(name);
    List arguments = bind(op, given, options.named);
    const Tags tags = read_tags(options.tags);
    if (!options.name.empty() && !(is_utf8(options.name) && is_value_name(options.name)))
      misuse("'", printable(options.name), "' cannot be the name of a value");
    editor_.begin({});
    try {
      const NodeId node = options.types ? insert_typed(op, arguments, *options.types, tags)
                                        : editor_.build(op, arguments, nullptr, {}, tags);
      if (!node) misuse("nothing tells the type that ", name, " gives, so it must be given");
      name_results(node, options.name);
      return Access::wrap(GraphHandle(module_, &graph_), node);
    } catch (...) {
      editor_.roll_back();
      throw;
    }
  }

  /// A copy, as the host's handles still point to the draft.
  Graph verified() const {
    if (const auto fault = verify(graph_, *module_->dialects))
      misuse(fault->message, fault->node ? concat(", at: ", print(graph_, fault->node)) : "");
    return Graph(graph_);
  }

 private:
  static std::shared_ptr<Module> start(const Module& earlier, const std::string& name) {
    if (!is_utf8(name) || !is_name(name))
      misuse("'", printable(name), "' cannot be the name of a graph");
    auto module = std::make_shared<Module>(Module{earlier.dialects});
    module->graphs.emplace_back(Graph::Header{name});
    return module;
  }

  const Operator& find_operator(const std::string& name) const {
    if (const Operator* op = module_->dialects->find_operator(name)) return *op;
    const Fault fault = unknown_operator(*module_->dialects, name);
    throw Error({fault.what(), fault.hint});
  }

  List bind(const Operator& op, const std::vector<regraft::Term>& positional,
            const std::map<std::string, regraft::Term>& named) const {
    std::vector<std::string_view> labels(positional.size());
    std::vector<regraft::Term> given = positional;
    for (const auto& [label, term] : named) {
      labels.emplace_back(label);
      given.push_back(term);
    }
    List arguments;
    for (const auto index : bind_arguments(op, labels)) {
      const Parameter& parameter = op.parameters[arguments.size()];
      arguments.push_back(index ? normalized(parameter.kind, Access::unwrap(given[*index], graph_))
                                : parameter.fallback.value_or(Term()));
      require_known_graphs(arguments.back(), &earlier_);
    }
    if (op.role == Role::grad && !std::ranges::all_of(arguments, &Term::is<ValueId>))
      misuse("'grad' takes two values");
    return arguments;
  }

  Tags read_tags(const regraft::Tags& given) const {
    if (given.size() > Tags::kMost) misuse("a node has at most ", Tags::kMost, " tags");
    Tags tags;
    for (const auto& [name, term] : given) {
      const Term& value = Access::unwrap(term, graph_);
      if (!is_utf8(name) || !is_name(name))
        misuse("'", printable(name), "' cannot be the name of a tag");
      if (!Tags::can_hold(value)) misuse("a tag holds literals, not ", term.text());
      tags = tags.with(name, value);
    }
    return tags;
  }

  NodeId insert_typed(const Operator& op, const List& arguments,
                      const std::vector<regraft::Term>& given, const Tags& tags) {
    const Dialects& dialects = *module_->dialects;
    List types;
    for (const regraft::Term& type : given) {
      types.push_back(Access::unwrap(type, graph_));
      if (const auto fault = type_fault(types.back(), dialects)) misuse(*fault);
    }
    const NodeId node = editor_.insert(op, arguments, types, {}, tags);
    if (const auto fault = verify_signature(graph_, node, dialects)) misuse(fault->message);
    return node;
  }

  void name_results(NodeId node, const std::string& wanted) {
    for (const ValueId value : graph_.results(node)) {
      if (wanted.empty()) {
        naming_.name(value, "", {});
        continue;
      }
      std::string name = wanted;
      while (graph_.find_value(name)) name = concat(wanted, "_", ++repeats_[wanted] + 1);
      graph_.set_name(value, name);
    }
  }

  const Module& earlier_;
  std::shared_ptr<Module> module_;
  Graph& graph_;
  TypeOracle oracle_;
  Conditions conditions_;
  Workspaces workspaces_;
  Observations observations_;
  Editor editor_{workspaces_.all[0], observations_};
  Naming naming_{graph_};
  std::map<std::string, std::size_t> repeats_;
};

/// Gives the engine's many kinds of complaint as the one that hosts know.
auto reporting(const RuleSet& rules, const auto& step) {
  try {
    return step();
  } catch (const Fault& fault) {
    throw Error(rules.sources.diagnose(fault));
  } catch (const CallError& error) {
    throw Error({error.what(), error.hint});
  } catch (const Refusal& refusal) {
    misuse(refusal.what());
  } catch (const ArithmeticError& error) {
    misuse("in a size of the graph, ", error.what());
  }
}

}  // namespace
}  // namespace impl

class Builder::State {
 public:
  std::shared_ptr<const impl::RuleSet> rules;
  impl::Module done;
  std::unique_ptr<impl::Draft> draft = {};

  impl::Graph verified() const {
    return impl::reporting(*rules, [this] { return draft->verified(); });
  }
};

Builder::Builder(const RuleSet& rules, const std::string& graph_name) {
  const auto& own = impl::Access::unwrap(rules);
  state_ = std::make_unique<State>(State{own, {std::make_shared<impl::Dialects>(own->dialects)}});
  state_->draft = std::make_unique<impl::Draft>(*own, state_->done, graph_name);
}

Builder::~Builder() = default;

Builder::State& Builder::state() const {
  if (!state_) impl::misuse("this builder has finished");
  return *state_;
}

Node Builder::add(const std::string& op, const std::vector<Term>& arguments,
                  const NodeOptions& options) {
  return impl::reporting(*state().rules,
                         [&] { return state_->draft->add(op, arguments, options); });
}

Value Builder::call(const std::string& op, const std::vector<Term>& arguments,
                    const NodeOptions& options) {
  const impl::Operator* known = state().done.dialects->find_operator(op);
  if (known != nullptr && (known->results.size() != 1 || known->variadic()))
    impl::misuse(op, " does not give exactly one result, so it needs 'add'");
  return add(op, arguments, options).results().front();
}

Value Builder::input(const Term& type, const std::string& name) {
  return call("input", {}, {.types = std::vector{type}, .name = name});
}

void Builder::output(const std::vector<Term>& values) { add("return", {Term::list(values)}); }

void Builder::next_graph(const std::string& name) {
  impl::Graph graph = state().verified();
  if (name == graph.header().name || state_->done.find_graph(name) != nullptr)
    impl::misuse("there is already a graph named '", name, "'");
  state_->draft = std::make_unique<impl::Draft>(*state_->rules, state_->done, name);
  state_->done.graphs.push_back(std::move(graph));
}

Graph Builder::finish() {
  state().done.graphs.push_back(state().verified());
  const auto module = std::make_shared<const impl::Module>(std::move(state_->done));
  state_.reset();
  return impl::Access::wrap(module, module->graphs.size() - 1);
}

}  // namespace regraft
