#include "regraft/builder.hpp"

#include "api/access.hpp"
#include "rewrite/module_builder.hpp"

namespace regraft {

class Builder::State : public impl::ModuleBuilder {
 public:
  using ModuleBuilder::ModuleBuilder;
};

Builder::Builder(const RuleSet& rules, const std::string& graph_name)
    : state_(
          std::make_unique<State>(impl::Access::unwrap(rules), impl::Graph::Header{graph_name})) {}

Builder::~Builder() = default;

Builder::State& Builder::state() const {
  if (!state_) impl::misuse("this builder has finished");
  return *state_;
}

Node Builder::add(const std::string& op, const std::vector<Term>& arguments,
                  const NodeOptions& options) {
  const impl::GraphHandle graph = state().graph();
  const auto own = [&graph](const Term& term) { return impl::Access::unwrap(term, *graph); };
  impl::NewNode node{op};
  for (const Term& argument : arguments) node.arguments.push_back(own(argument));
  for (const auto& [label, argument] : options.named) node.named[label] = own(argument);
  for (const auto& [name, value] : options.tags) node.tags[name] = own(value);
  if (options.types)
    std::ranges::transform(*options.types, std::back_inserter(node.types.emplace()), own);
  if (!options.name.empty()) node.names = {options.name};
  return impl::Access::wrap(graph, state_->add(node));
}

Value Builder::call(const std::string& op, const std::vector<Term>& arguments,
                    const NodeOptions& options) {
  const impl::Operator* known = state().dialects().find_operator(op);
  if (known != nullptr && (known->results.size() != 1 || known->variadic()))
    impl::misuse(op, " does not give exactly one result, so it needs 'add'");
  return add(op, arguments, options).results().front();
}

Value Builder::input(const Term& type, const std::string& name) {
  return call("input", {}, {.types = std::vector{type}, .name = name});
}

void Builder::output(const std::vector<Term>& values) { add("return", {Term::list(values)}); }

void Builder::next_graph(const std::string& name) { state().next_graph({name}); }

Graph Builder::finish() {
  const auto module = std::make_shared<const impl::Module>(state().finish());
  state_.reset();
  return impl::Access::wrap(module, module->graphs.size() - 1);
}

}  // namespace regraft
