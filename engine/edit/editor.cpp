#include "edit/editor.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "edit/hoisting.hpp"
#include "edit/nesting.hpp"
#include "edit/refusal.hpp"
#include "ir/kinds.hpp"
#include "ir/partial_types.hpp"
#include "ir/verifier.hpp"

namespace regraft::impl {
namespace {

/// A search in one of the journal's lists is that much faster than a step of a match.
constexpr std::size_t kComparisonsPerStep = 16;

}  // namespace

void Editor::set_differentiation(const Differentiation* host) {
  if (host != nullptr) {
    gradient_paths_.emplace(workspace_, journal_, *host);
  } else {
    gradient_paths_.reset();
  }
}

void Editor::begin(std::span<const std::string> changes) {
  for (const NodeId node : journal_.doomed) journal_.doom[node.index] = false;
  const auto clear = [](auto&... lists) { (lists.clear(), ...); };  // keeps their capacity
  clear(journal_.matched, journal_.created, journal_.copies, journal_.doomed, journal_.redirected,
        journal_.moved, journal_.retyped, journal_.tagged, journal_.heirs, journal_.erased,
        journal_.reinferred, hints_, disturbances_);
  journal_.changes = changes;
  journal_.first_new = graph_.node_capacity();
  journal_.placed = 0;
  first_new_value_ = graph_.value_capacity();
}

void Editor::note_matched(NodeId node) {
  workspace_.work_limit.spend(journal_.matched.size() / kComparisonsPerStep);
  if (std::ranges::count(journal_.matched, node) == 0) journal_.matched.push_back(node);
}

NodeId Editor::build(const Operator& op, std::span<Term> arguments, const Term* annotation,
                     NodeId position, const Tags& tags) {
  const bool repeatable = annotation == nullptr && workspace_.typing.types_suffice(op) &&
                          typed_calls_.select(op, arguments);
  if (const List* known = repeatable ? typed_calls_.types() : nullptr)
    return insert(op, arguments, *known, position, tags);
  if (op.role == Role::constant && annotation != nullptr) {
    const auto* items = arguments[0].get<List>();
    if (items != nullptr && std::ranges::any_of(*items, &Term::is<Size>))
      refuse("a constant cannot hold ", to_string(arguments[0]), ", as a size in it varies");
    arguments[0] = workspace_.elements.stored(op, arguments[0], *annotation);
  }
  const List given = fitted(op, arguments, position);
  const auto types = workspace_.typing.infer(op, given, annotation);
  if (!types) return {};
  const NodeId node = insert(op, given, *types, position, tags);
  if (const auto fault = verify_results(graph_, node, *workspace_.module.dialects))
    refuse(fault->message);
  if (const auto fault = op.role == Role::constant ? verify_constant(graph_, node) : std::nullopt)
    refuse(fault->message);
  // Each call gets numbers of its own for its unknown sizes.
  if (repeatable && std::ranges::equal(given, arguments) &&
      std::ranges::none_of(*types, is_partial))
    typed_calls_.remember(node);
  return node;
}

NodeId Editor::build_typed(const Operator& op, std::span<const Term> arguments, const List& types,
                           NodeId position, const Tags& tags) {
  const Dialects& dialects = *workspace_.module.dialects;
  for (const Term& type : types) {
    if (type.is<ValueId>()) continue;
    if (const auto fault = type_fault(type, dialects)) refuse(*fault);
  }
  const List given = fitted(op, arguments, position);
  List results = workspace_.typing.with_strides(op, given, types);
  for (Term& type : results) {
    if (const auto* like = type.get<ValueId>()) type = graph_.type(*like);
  }
  const NodeId node = insert(op, given, results, position, tags);
  if (const auto fault = verify_results(graph_, node, dialects)) refuse(fault->message);
  return node;
}

NodeId Editor::clone(NodeId original, NodeId position) {
  require_call(original, "cloned");
  List types;
  for (const ValueId result : graph_.results(original)) types.push_back(graph_.type(result));
  const NodeId copy = insert(graph_.op(original), graph_.arguments(original), types, position,
                             graph_.tags(original));
  for (std::size_t i = 0; i < types.size(); ++i) {
    journal_.copies.emplace_back(graph_.result(original, i), graph_.result(copy, i));
  }
  safety_.check_copy(original, copy);
  return copy;
}

std::pair<GraphName, std::vector<ValueId>> Editor::nest(std::span<const ValueId> inputs,
                                                        std::span<const ValueId> outputs) {
  Module& module = workspace_.module;
  std::string name;
  for (std::size_t i = module.graphs.size(); name.empty() || module.find_graph(name) != nullptr;
       ++i)
    name = concat(graph_.header().name, "_body", i);
  workspace_.work_limit.spend(graph_.size() + module.graphs.size());
  const Dialects& dialects = *module.dialects;
  Nested made = impl::nest(graph_, name, inputs, outputs, *dialects.find_operator("input"),
                           *dialects.find_operator("return"));
  for (const NodeId node : made.originals) note_matched(node);
  const auto is_outer = [this](const Graph& each) { return &each == &graph_; };
  module.graphs.insert(std::ranges::find_if(module.graphs, is_outer), std::move(made.graph));
  return {GraphName{nested_.emplace_back(std::move(name))}, std::move(made.captured)};
}

List Editor::unnest(const Graph& body, std::span<const ValueId> inputs, NodeId position) {
  const std::string& name = body.header().name;
  if (&body == &graph_ || body.boundary()) refuse("graph '", name, "' cannot be inlined here");
  const auto is_input = [&body](NodeId node) { return body.op(node).role == Role::input; };
  if (const auto count = std::ranges::count_if(body.nodes(), is_input); count != std::ssize(inputs))
    refuse("graph '", name, "' takes ", counted(count, "input"), ", not ", inputs.size());
  std::vector<ValueId> copies(body.value_capacity());
  const auto arguments_of = [&](NodeId node) {
    const auto copy_of = [&copies](ValueId value) { return copies[value.index]; };
    return with_values_replaced(body.arguments(node), copy_of).as<List>();
  };
  for (const NodeId node : body.nodes()) {
    const Role role = body.op(node).role;
    if (role == Role::input || role == Role::param) {
      const ValueId own = body.result(node);
      const ValueId given = role == Role::param ? parameter_like(body, node, position) : inputs[0];
      if (role == Role::input) inputs = inputs.subspan(1);
      if (!compatible(graph_.type(given), body.type(own))) {
        refuse("graph '", name, "' takes ", to_string(body.type(own)), ", not ",
               to_string(graph_.type(given)));
      }
      copies[own.index] = given;
    } else if (role != Role::output) {
      List types;
      for (const ValueId result : body.results(node))
        types.push_back(anonymized(body.type(result)));
      const NodeId copy =
          insert(body.op(node), arguments_of(node), types, position, body.tags(node));
      for (std::size_t i = 0; i < types.size(); ++i) {
        copies[body.result(node, i).index] = graph_.result(copy, i);
        suggest_name(graph_.result(copy, i), body.name(body.result(node, i)));
      }
    }
  }
  return arguments_of(body.last())[0].as<List>();
}

/// A parameter's name means the same in all graphs of a file.
ValueId Editor::parameter_like(const Graph& body, NodeId node, NodeId position) {
  workspace_.work_limit.spend(graph_.size() / kComparisonsPerStep);
  const List name = body.arguments(node);
  for (const NodeId own : graph_.nodes()) {
    if (graph_.op(own).role == Role::param && graph_.arguments(own) == name)
      return graph_.result(own);
  }
  const Term& type = body.type(body.result(node));
  const ValueId made =
      graph_.result(insert(body.op(node), name, {&type, 1}, position, body.tags(node)));
  suggest_name(made, body.name(body.result(node)));
  return made;
}

void Editor::drop_unnamed_graphs() {
  for (const std::string& name : std::exchange(nested_, {})) {
    const auto names_it = [&](NodeId node) {
      return !graph_.erased(node) &&
             std::ranges::count(graph_.arguments(node), Term(GraphName{name})) > 0;
    };
    auto& graphs = workspace_.module.graphs;
    const auto is_it = [&name](const Graph& each) { return each.header().name == name; };
    if (std::ranges::none_of(journal_.created, names_it))
      graphs.erase(std::ranges::find_if(graphs, is_it));
  }
}

void Editor::suggest_name(ValueId value, std::string_view word, ValueId source) {
  if (value.index < first_new_value_) return;
  hints_.resize(graph_.value_capacity() - first_new_value_);
  NameHint& hint = hints_[value.index - first_new_value_];
  if (hint.word.empty() && !hint.source) hint = {word, source};
}

void Editor::replace(ValueId old, ValueId replacement) {
  if (old == replacement) return;
  // A replacement may wrap the value that it replaces, so the uses in new nodes stay.
  uses_.clear();
  std::ranges::copy_if(graph_.uses(old), std::back_inserter(uses_), [this](UseId use) {
    workspace_.work_limit.spend(1);
    return !journal_.is_new(graph_.user(use));
  });
  substitute(old, uses_, replacement, true);
  const NodeId node = graph_.definition(old);
  // What was known of the old value holds for the new one.
  if (journal_.is_new(graph_.definition(replacement)) && is_partial(graph_.type(replacement)) &&
      compatible(graph_.type(old), graph_.type(replacement))) {
    set_type(replacement, sharpened(graph_.type(old), graph_.type(replacement)));
  }
  inherit_tags(graph_.definition(replacement), node);
  if (!graph_.unused(old)) return;
  if (graph_.op(node).role != Role::call && graph_.op(node).role != Role::constant) return;
  if (journal_.is_new(graph_.definition(replacement)))
    journal_.heirs.emplace_back(old, replacement);
  const auto unused = [this](ValueId result) { return graph_.unused(result); };
  if (std::ranges::all_of(graph_.results(node), unused)) erase(node);
}

/// For a replacement that an earlier edit made, when it was not yet known what it would replace.
void Editor::inherit_tags(NodeId heir, NodeId replaced) {
  if (!journal_.is_new(heir) || graph_.op(replaced).role != Role::call) return;
  Tags tags = graph_.tags(replaced);
  const Tags own = graph_.tags(heir);
  if (own == tags) return;
  for (const Term& tag : own.entries()) tags = tags.with(Tags::name(tag), Tags::value(tag));
  graph_.set_tags(heir, tags);
}

void Editor::redirect(std::span<const UseId> uses, ValueId replacement) {
  while (!uses.empty()) {
    const ValueId old = graph_.value(uses.front());
    const auto end =
        std::ranges::find_if(uses, [&](UseId use) { return graph_.value(use) != old; });
    if (old != replacement) substitute(old, {uses.begin(), end}, replacement, false);
    uses = {end, uses.end()};
  }
}

void Editor::retype(ValueId value, const Term& type) {
  if (const auto fault = type_fault(type, *workspace_.module.dialects)) refuse(*fault);
  const NodeId node = graph_.definition(value);
  const bool is_given = graph_.op(node).role == Role::param || graph_.op(node).role == Role::input;
  if (!is_given || (is_partial(graph_.type(value)) && compatible(graph_.type(value), type)))
    return sharpen(value, type);
  if (type == graph_.type(value)) return;
  journal_.retyped.push_back({{value, graph_.type(value)}, graph_.node_capacity()});
  set_type(value, type);
}

void Editor::sharpen(ValueId value, const Term& type) {
  const Term& own = graph_.type(value);
  if (type == own) return;
  if (!is_partial(own) || !compatible(own, type))
    refuse("the type of ", describe(graph_, graph_.definition(value)),
           " follows from its operator");
  if (const Term sharper = sharpened(type, own); sharper != own) reinfer(value, sharper);
}

void Editor::reinfer(ValueId value, const Term& type) {
  journal_.reinferred.push_back({value, graph_.type(value)});
  set_type(value, type);
}

void Editor::move(NodeId node, NodeId position) {
  require_call(node, "moved");
  shift(node, position);
}

bool Editor::hoist(NodeId source, NodeId reader) {
  const auto nodes = nodes_to_hoist(graph_, source, reader, workspace_.work_limit);
  for (const NodeId node : nodes) shift(node, reader);
  return !nodes.empty();
}

void Editor::shift(NodeId node, NodeId position) {
  if (position == node || position == graph_.next(node)) return;
  spend_on_checks(1);
  safety_.check_move(node, position);
  journal_.moved.push_back({node, graph_.next(node)});
  journal_.placed = 0;
  relocate(node, position);
}

void Editor::erase(NodeId node) {
  if (graph_.op(node).role != Role::constant) require_call(node, "erased");
  spend_on_checks(1);
  if (journal_.is_doomed(node)) return;
  journal_.doomed.push_back(node);
  if (node.index >= journal_.doom.size()) journal_.doom.resize(2 * graph_.node_capacity());
  journal_.doom[node.index] = true;
}

void Editor::tag(NodeId node, const std::string& name, const Term& value) {
  if (!Tags::can_hold(value)) refuse("a tag cannot hold ", to_string(value, graph_.namer()));
  const Tags before = graph_.tags(node);
  const Tags after = before.with(name, value);
  if (after == before) return;
  workspace_.work_limit.add_tag(after, name, value);
  journal_.tagged.push_back({node, before});
  graph_.set_tags(node, after);
}

bool Editor::commit() {
  if (journal_.empty()) {
    drop_unnamed_graphs();
    return false;
  }
  spend_on_checks(journal_.created.size());
  settle();
  if (safety_.lets_ranks_diverge()) workspace_.usage.diverged = true;
  sweep();
  drop_unnamed_graphs();
  name_new_values();
  const auto survives = [this](NodeId node) { return !graph_.erased(node); };
  std::erase_if(journal_.created, std::not_fn(survives));
  return !journal_.empty();
}

void Editor::settle() {
  place_new_nodes();
  if (!disturbances_.empty()) {
    infer_again(workspace_, journal_, disturbances_,
                [this](ValueId value, const Term& type) { reinfer(value, type); });
  }
  safety_.check_outcome();
}

bool Editor::rehearse() {
  const bool changed = !journal_.empty();
  if (changed) settle();
  roll_back();
  return changed;
}

void Editor::roll_back() {
  for (const auto& [node, tags] : journal_.tagged | std::views::reverse)
    graph_.set_tags(node, tags);
  for (const auto& [use, value] : journal_.redirected | std::views::reverse)
    set_operand(use, value);
  for (const auto& [node, next] : journal_.moved | std::views::reverse) relocate(node, next);
  for (const auto& change : journal_.retyped | std::views::reverse) {
    set_type(change.subject, change.before);
  }
  for (const auto& [value, type] : journal_.reinferred | std::views::reverse) set_type(value, type);
  for (const NodeId node : journal_.created | std::views::reverse) remove(node);
  drop_unnamed_graphs();
}

void Editor::require_call(NodeId node, std::string_view edit) const {
  if (graph_.op(node).role != Role::call) refuse("'", graph_.op(node).name, "' cannot be ", edit);
}

NodeId Editor::insert(const Operator& op, std::span<const Term> arguments,
                      std::span<const Term> types, NodeId position, const Tags& tags) {
  const NodeId node = graph_.insert(op, arguments, types, position);
  for (const ValueId result : graph_.results(node)) {
    const Term& given = graph_.type(result);
    if (const Term type = numbered(given, workspace_.module); type.identity() != given.identity())
      graph_.set_type(result, type);
  }
  journal_.created.push_back(node);
  graph_.set_tags(node, tags);
  workspace_.aliasing.touched(node);
  workspace_.usage.touched(node);
  for (const UseId use : graph_.operands(node))
    workspace_.stride_reach.connected(graph_.value(use));
  workspace_.work_limit.add_node(node);
  return node;
}

void Editor::set_operand(UseId use, ValueId value) {
  const ValueId before = graph_.value(use);
  graph_.set_operand(use, value);
  workspace_.aliasing.redirected(use, before);
  workspace_.usage.redirected(use, before);
  workspace_.stride_reach.connected(value);
  workspace_.typing.forget_strides(graph_.user(use));
  workspace_.elements.forget(graph_.user(use));
}

void Editor::set_type(ValueId value, const Term& type) {
  graph_.set_type(value, numbered(type, workspace_.module));
  workspace_.usage.touched(graph_.definition(value));
  workspace_.memory_model.forget();
  workspace_.elements.forget(graph_.definition(value));
  workspace_.typing.forget_strides(graph_.definition(value));
  for (const UseId use : graph_.uses(value)) {
    workspace_.work_limit.spend(1);
    workspace_.elements.forget(graph_.user(use));
  }
}

void Editor::relocate(NodeId node, NodeId position) {
  workspace_.usage.leaving(node);
  graph_.move(node, position);
  workspace_.aliasing.touched(node);
}

void Editor::remove(NodeId node) {
  workspace_.usage.leaving(node);
  workspace_.aliasing.touched(node);
  graph_.erase(node);
}

List Editor::fitted(const Operator& op, std::span<const Term> arguments, NodeId position) {
  const Dialects& dialects = *workspace_.module.dialects;
  List given;
  for (const Parameter& parameter : op.parameters) {
    given.push_back(normalized(parameter.kind, with_values(arguments[given.size()], position)));
    if (!fits(parameter.kind, given.back(), graph_, dialects)) {
      const auto* value = given.back().get<ValueId>();
      if (given.back().is<Unknown>()) {
        refuse("argument '", parameter.name, "' of ", op.name,
               " is unknown here, as is a float that follows from a size that varies");
      }
      refuse("argument '", parameter.name, "' of ", op.name, " takes ", to_string(parameter.kind),
             ", not ", to_string(given.back(), graph_.namer()),
             value != nullptr ? " : " + to_string(graph_.type(*value)) : "");
    }
  }
  return given;
}

/// The argument with each symbolic size replaced by an earlier value that holds it.
Term Editor::with_values(const Term& argument, NodeId position) {
  if (const auto* items = argument.get<List>()) {
    List all;
    for (const Term& item : *items) all.push_back(with_values(item, position));
    return all;
  }
  if (!argument.is<Size>()) return argument;
  ValueId& holder = size_holders_[argument];
  const auto available = [&](NodeId node) {
    return !graph_.erased(node) && (!position || graph_.precedes(node, position));
  };
  if (holder && available(graph_.definition(holder))) return holder;
  for (const NodeId node : graph_.nodes() | std::views::take_while(available)) {
    for (const ValueId result : graph_.results(node)) {
      if (known_size(graph_, result) == argument) return holder = result;
    }
  }
  refuse("no earlier value holds the size ", to_string(argument));
}

void Editor::substitute(ValueId old, std::span<const UseId> uses, ValueId replacement, bool whole) {
  workspace_.work_limit.spend(uses.size());
  spend_on_checks(1);
  // Checked first, because a cycle would trap the analyses that the other checks rely on.
  const NodeId definition = graph_.definition(replacement);
  place_new_nodes();
  for (const UseId use : uses) {
    const NodeId user = graph_.user(use);
    if (graph_.precedes(definition, user) || hoist(definition, user)) continue;
    refuse(describe(graph_, user), " would use ", describe(graph_, definition),
           " before its definition",
           journal_.is_new(definition) ? "; 'insert' can place it earlier" : "");
  }
  place_new_nodes();
  const Safety::Difference difference = safety_.check_substitution(old, uses, replacement, whole);
  check_gradients(old, uses, replacement);
  for (const UseId use : uses) {
    journal_.redirected.push_back({use, old});
    set_operand(use, replacement);
    if (difference != Safety::Difference::none)
      disturbances_.push_back({use, difference == Safety::Difference::type});
  }
}

void Editor::place_new_nodes() {
  while (journal_.placed < journal_.created.size()) {
    workspace_.work_limit.spend(1);
    const std::size_t turn = journal_.placed++;
    const NodeId node = journal_.created[turn];
    if (turn == 0 || graph_.precedes(node, journal_.earliest)) journal_.earliest = node;
    if (turn == 0 || graph_.precedes(journal_.latest, node)) journal_.latest = node;
    for (const UseId use : graph_.operands(node)) {
      const NodeId source = graph_.definition(graph_.value(use));
      if (!graph_.precedes(source, node) && !hoist(source, node))
        refuse(describe(graph_, source), " is used before its definition");
    }
  }
}

void Editor::check_gradients(ValueId old, std::span<const UseId> uses, ValueId replacement) {
  if (!gradient_paths_ || journal_.declares(kGradients)) return;
  // What a write gives is read through its operand too.
  if (uses.empty() && !graph_.op(graph_.definition(old)).mutates()) return;
  gradient_paths_->check_substitution(old, replacement);
}

void Editor::spend_on_checks(std::size_t edits) {
  workspace_.work_limit.spend(edits + workspace_.aliasing.take_steps());
}

/// Erases the doomed nodes, and then whatever the firing has left unused and free of effects.
void Editor::sweep() {
  suspects_ = journal_.created;
  for (const auto& change : journal_.redirected) {
    const NodeId source = graph_.definition(change.before);
    if (suspects_.empty() || suspects_.back() != source) suspects_.push_back(source);
  }
  const auto drop = [&](NodeId node) {
    for (const UseId use : graph_.operands(node))
      suspects_.push_back(graph_.definition(graph_.value(use)));
    remove(node);
    journal_.erased.push_back(node);
  };
  for (const NodeId node : journal_.doomed) drop(node);
  const auto unused = [this](ValueId result) { return graph_.unused(result); };
  while (!suspects_.empty()) {
    const NodeId node = suspects_.back();
    suspects_.pop_back();
    if (graph_.erased(node) || !graph_.op(node).removable()) continue;
    if (std::ranges::all_of(graph_.results(node), unused)) drop(node);
  }
}

void Editor::name_new_values() {
  hints_.resize(graph_.value_capacity() - first_new_value_);
  for (const auto& [old, heir] : journal_.heirs) {
    if (!graph_.name(heir).empty() || graph_.name(old).empty()) continue;
    graph_.transfer_name(old, heir);
    workspace_.work_limit.spend(hints_.size() / kComparisonsPerStep);
    for (NameHint& hint : hints_) hint.source = hint.source == old ? heir : hint.source;
    // Its node may live on for the sake of another result.
    if (!graph_.erased(graph_.definition(old))) naming_.name(old, "unused", heir);
  }
  for (const NodeId node : journal_.created) {
    if (graph_.erased(node)) continue;
    for (const ValueId value : graph_.results(node)) {
      const NameHint& hint = hints_[value.index - first_new_value_];
      if (graph_.name(value).empty()) naming_.name(value, hint.word, hint.source);
    }
  }
}

}  // namespace regraft::impl
