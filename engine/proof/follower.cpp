#include "proof/follower.hpp"

#include <algorithm>

#include "ir/kinds.hpp"

namespace regraft::impl::proof {
namespace {

/// How deep meanings may be spelt in other calls, which ends a circle of them.
constexpr std::size_t kDeepestMeaning = 16;

bool is_size(const Term& term) { return term.is<std::int64_t>() || term.is<Size>(); }

bool has_known_size(const Graph& graph, ValueId value) { return is_size(known_size(graph, value)); }

/// A list that starts with a word is one meaning. Any other has one for each result.
bool is_for_each_result(const Term& meaning) {
  const auto* items = meaning.get<List>();
  return items != nullptr && (items->empty() || !items->front().is<std::string>());
}

bool has_unknown(const Term& meaning) {
  return meaning.is<List>() ? std::ranges::any_of(meaning.as<List>(), has_unknown)
                            : meaning.is<Unknown>();
}

std::string device_of(const Graph& graph, NodeId node) {
  for (const ValueId result : graph.results(node)) {
    if (const auto* tensor = graph.type(result).get<TensorType>()) return tensor->device;
  }
  return "";
}

/// The result that is the same tensor as a written operand, if there is one.
ValueId result_in_place(const Graph& graph, UseId use) {
  for (const ValueId result : graph.results(graph.user(use))) {
    if (aliased_use(graph, result) == use) return result;
  }
  return {};
}

}  // namespace

Follower::Follower(Proof& proof, Facts& facts, const Graph& graph, std::size_t stage,
                   Axis next_loop)
    : proof_(proof),
      domain_(proof.domain),
      facts_(facts),
      graph_(graph),
      stage_(stage),
      next_loop_(next_loop),
      next_(graph.size() == 0 ? NodeId() : *graph.nodes().begin()) {}

Follower::Held& Follower::held(ValueId value) {
  if (value.index >= values_.size()) values_.resize(graph_.value_capacity());
  return values_[value.index];
}

void Follower::give(ValueId value, Traced content) { held(value) = {std::move(content), 0}; }

Extent Follower::extent(const Term& size) {
  const AxisSet loops = only(next_loop_) - only(kOutermostLoop);
  return domain_.symbols.extent(size, domain_.mesh.batches | loops);
}

Shape Follower::shape_of(ValueId value) {
  Shape shape;
  if (const auto* tensor = graph_.type(value).get<TensorType>()) {
    for (const Term& size : tensor->shape) shape.push_back(extent(size));
  }
  return shape;
}

std::optional<Doubt> Follower::advance() {
  for (; next_; next_ = graph_.next(next_)) {
    try {
      visit(next_, 0);
    } catch (const Waiting& waiting) {
      return Doubt{site(next_), waiting.reason};
    } catch (const Obstacle& obstacle) {
      throw Stopped{{site(next_), obstacle.what()}, !proof_.suspects.closed()};
    } catch (const ArithmeticError& error) {
      throw Stopped{{site(next_), error.what()}, !proof_.suspects.closed()};
    }
  }
  return std::nullopt;
}

void Follower::visit(NodeId node, std::size_t depth) {
  Visit visit{node};
  switch (graph_.op(node).role) {
    case Role::call: return follow_call(node, depth);
    case Role::constant: {
      const ValueId value = graph_.result(node);
      Key key = Key(Form::leaf) << domain_.terms.literal(graph_.argument(node, 0));
      key << domain_.terms.literal(facts_.number_kind(graph_, graph_.type(value)));
      return define(visit, {domain_.leaf(key, 0, shape_of(value))});
    }
    case Role::output:
      for (const Term values = graph_.argument(node, 0); const Term& output : values.as<List>()) {
        const auto* value = output.get<ValueId>();
        const Key key = Key(Form::leaf) << literal(output).key;
        outputs_.push_back(
            {node, value != nullptr ? read(*value) : Traced{domain_.leaf(key, 0, {})}});
      }
      return;
    case Role::grad:
      gradients_[graph_.argument(node, 0).as<ValueId>()] = {
          node, read(graph_.argument(node, 1).as<ValueId>())};
      return;
    case Role::param:
    case Role::input:
      if (const ValueId value = graph_.result(node); has_known_size(graph_, value))
        give(value, {domain_.number(extent(known_size(graph_, value)))});
      return;
    case Role::boundary: return;
  }
}

void Follower::check_types(NodeId node) {
  const auto types = facts_.inferred_types(graph_, node);
  if (!types || types->size() != graph_.result_count(node)) return;
  // Sums of symbols may be spelt in two ways, so only a difference by a number counts.
  const auto agree = [this](const Term& a, const Term& b) {
    if (!is_size(a) || !is_size(b)) return true;
    return extent(a) == extent(b) || extent(a).symbols != extent(b).symbols;
  };
  for (const ValueId result : graph_.results(node)) {
    const Term& inferred = (*types)[graph_.result_index(result)];
    const Term& stated = graph_.type(result);
    bool alike = true;
    if (inferred.is<TensorType>() && stated.is<TensorType>()) {
      const TensorType& a = inferred.as<TensorType>();
      const TensorType& b = stated.as<TensorType>();
      alike = a.dtype == b.dtype && std::ranges::equal(a.shape, b.shape, agree);
    } else if (inferred.is<Word>() && has_known_size(graph_, result) &&
               inferred.as<Word>().parameters.size() == 1) {
      alike = agree(inferred.as<Word>().parameters[0], known_size(graph_, result));
    }
    if (!alike)
      throw Obstacle(concat("it gives ", to_string(inferred), ", which is not its stated type"));
  }
}

void Follower::follow_call(NodeId node, std::size_t depth) {
  if (depth == 0 && node.index >= first_made_) check_types(node);
  const Operator& op = graph_.op(node);
  Visit visit{node, depth};
  std::vector<Placed> results;
  const auto is_known = [this](ValueId result) { return has_known_size(graph_, result); };
  const auto is_written = [this](UseId use) { return graph_.parameter(use).kind.written; };
  if (op.traits.pure && !op.traits.collective &&
      std::ranges::all_of(graph_.results(node), is_known) &&
      std::ranges::none_of(graph_.operands(node), is_written))
    return define(visit, std::vector<Placed>(graph_.result_count(node)));

  if (depth > kDeepestMeaning)
    throw Obstacle(concat("the meaning of ", op.name, " leads back to itself"));
  std::vector<NodeId> spelt;
  const Term meaning = facts_.meaning(graph_, node, spelt);
  if (has_unknown(meaning)) return define(visit, follow_plain_call(visit));
  for (const NodeId inner : spelt) this->visit(inner, depth + 1);

  for (const UseId use : graph_.operands(node) | std::views::filter(is_written)) {
    if (!result_in_place(graph_, use)) throw Obstacle("its meaning does not say what it writes");
  }
  const std::size_t count = graph_.result_count(node);
  if (is_for_each_result(meaning) && meaning.as<List>().size() != count) {
    throw Fault(facts_.meaning_text(op),
                concat("this gives ", counted(meaning.as<List>().size(), "meaning"), " for the ",
                       counted(count, "result"), " of ", op.name));
  }
  if (count == 0 && !is_for_each_result(meaning)) interpret(meaning, visit);
  for (; visit.result < count; ++visit.result) {
    const Placed result =
        interpret(is_for_each_result(meaning) ? meaning.as<List>()[visit.result] : meaning, visit);
    results.push_back(domain_.expand(result, shape_of(graph_.result(node, visit.result))));
  }
  // The nodes that a meaning has made are no part of the graph's own story.
  for (const NodeId inner : spelt) {
    for (const ValueId result : graph_.results(inner)) visit.received.push_back(read(result));
  }
  collectives_ += visit.collectives;
  define(visit, std::move(results));
}

// What the call writes, and the hidden state that it leaves, count as further results.
std::vector<Placed> Follower::follow_plain_call(Visit& visit) {
  const NodeId node = visit.node;
  const Operator& op = graph_.op(node);
  if (op.opaque())
    throw Obstacle(concat("nothing is known of ", op.name,
                          ", which is declared neither pure nor with its effects"));
  if (op.traits.collective)
    throw Obstacle(concat("no dialect says what the collective ", op.name, " means"));

  Invocation call = invocation(visit);
  const std::string device = device_of(graph_, node);
  for (const auto* classes : {&op.traits.effects, &op.traits.reads}) {
    for (const std::string& name : *classes) {
      visit.received.push_back(state(state_name(name, device)));
      call.operands.push_back(visit.received.back().placed);
      call.parameters.push_back(op.parameters.size());
    }
  }
  std::vector<ValueId> written;
  for (const UseId use : graph_.operands(node)) {
    if (!graph_.parameter(use).kind.written || result_in_place(graph_, use)) continue;
    written.push_back(graph_.value(use));
    call.results.push_back(shape_of(written.back()));
  }
  call.results.resize(call.results.size() + op.traits.effects.size());
  if (op.has_effects() || !written.empty()) call.axes = [] { return Unknown(); };

  std::vector<Placed> results = proof_.calls.results(std::move(call));
  auto more = results.begin() + static_cast<std::ptrdiff_t>(graph_.result_count(node));
  for (const ValueId target : written)
    writes_.push_back({storage_of(target), target, traced(visit, *more++)});
  for (const std::string& name : op.traits.effects)
    states_[state_name(name, device)] = traced(visit, *more++);
  results.resize(graph_.result_count(node));
  return results;
}

Follower::StateName Follower::state_name(const std::string& name, const std::string& device) {
  return {name, facts_.ask(graph_, "per_device", {name}) == Term(true) ? device : ""};
}

Traced Follower::state(const StateName& name) {
  if (const auto found = states_.find(name); found != states_.end()) return found->second;
  const Key key = Key(Form::leaf) << domain_.terms.literal(List{name.first, name.second});
  return {domain_.leaf(key, domain_.mesh.batches, {})};
}

Invocation::Literal Follower::literal(const Term& argument) {
  Invocation::Literal result;
  const auto add = [&](const auto& self, const Term& given) -> void {
    const Term item = known_size(graph_, given);
    if (item.is<GraphName>()) throw Obstacle("no dialect says how it runs its nested graph");
    if (is_size(item)) {
      const Extent size = extent(item);
      result.key << 0 << size;
      result.varies |= domain_.symbols.varies(size);
      if (result.sizes) result.sizes->push_back(size);
    } else if (const auto* items = item.get<List>()) {
      result.key << 1 << items->size();
      result.sizes = &given == &argument ? std::optional(Shape()) : std::nullopt;
      for (const Term& inner : *items) self(self, inner);
    } else {
      result.key << 2 << (item.is<ValueId>() ? kZeros : domain_.terms.literal(item));
      result.sizes.reset();
    }
  };
  add(add, argument);
  return result;
}

Invocation Follower::invocation(const Visit& visit) {
  const NodeId node = visit.node;
  const Operator& op = graph_.op(node);
  Terms& terms = domain_.terms;
  Invocation call{};
  Key head = Key(Form::constant) << terms.literal(op.name);
  for (std::size_t i = 0; i < op.parameters.size(); ++i)
    call.literals.push_back(literal(canonical_argument(graph_, node, i, graph_.argument(node, i))));
  for (const UseId use : graph_.operands(node)) {
    const ValueId value = graph_.value(use);
    if (has_known_size(graph_, value)) continue;
    call.operands.push_back(read(value).placed);
    call.parameters.push_back(
        static_cast<std::size_t>(&graph_.parameter(use) - op.parameters.data()));
    const Term& type = graph_.type(value);
    const bool sees_strides = op.traits.strided && facts_.axes(graph_, node).is<Unknown>();
    head << terms.literal(sees_strides ? List{type, facts_.strides(graph_, value)}
                                       : facts_.number_kind(graph_, type));
  }
  for (const ValueId result : graph_.results(node)) {
    call.results.push_back(shape_of(result));
    if (graph_.type(result).is<TensorType>())
      head << terms.literal(facts_.number_kind(graph_, graph_.type(result)));
  }
  call.head = terms.intern(head << op.parameters.size(), 0);
  call.axes = [&facts = facts_, &graph = graph_, node, given = visit.axes] {
    return given.is<Unknown>() ? facts.axes(graph, node) : given;
  };
  if (visit.adjust) visit.adjust(call);
  return call;
}

Traced Follower::traced(const Visit& visit, Placed placed) {
  Traced result{std::move(placed)};
  const NodeId node = visit.node;
  if (!proof_.suspects.closed()) return result;
  for (const UseId use : graph_.operands(node)) result.follow(read(graph_.value(use)));
  for (const Traced& other : visit.received) result.follow(other);
  if (visit.depth > 0) return result;
  if (graph_.op(node).traits.reduces) result.reduced = site(node);
  proof_.suspects.examine(result, site(node), [&] { return describe_operands(node); });
  return result;
}

std::string Follower::describe_operands(NodeId node) {
  std::vector<std::string> all;
  for (const UseId use : graph_.operands(node)) {
    const std::string how = proof_.suspects.describe(read(graph_.value(use)).placed);
    if (!how.empty()) all.push_back(concat("%", graph_.name(graph_.value(use)), " ", how));
  }
  if (all.empty()) return "";
  const Operator& op = graph_.op(node);
  const bool unexplained =
      facts_.meaning_text(op).empty() && facts_.axes(graph_, node).is<Unknown>();
  return concat(": ", join(all, ", and "),
                unexplained ? concat(", and no dialect gives the axes of ", op.name) : "");
}

void Follower::define(const Visit& visit, std::vector<Placed> results) {
  const NodeId node = visit.node;
  std::vector<Traced> all;
  for (const ValueId value : graph_.results(node)) {
    if (has_known_size(graph_, value)) {
      all.push_back({domain_.number(extent(known_size(graph_, value)))});
      continue;
    }
    if (!proof_.suspects.closed()) {
      proof_.suspects.note_original(results[all.size()], visit.depth == 0
                                                             ? concat("%", graph_.name(value))
                                                             : "result of " + graph_.op(node).name);
    }
    all.push_back(traced(visit, std::move(results[all.size()])));
  }
  for (const UseId use : graph_.operands(node)) {
    const ValueId result =
        graph_.parameter(use).kind.written ? result_in_place(graph_, use) : ValueId();
    if (result) writes_.push_back({storage_of(result), result, all[graph_.result_index(result)]});
  }
  for (const ValueId value : graph_.results(node))
    held(value) = {std::move(all[graph_.result_index(value)]), writes_.size()};
}

ValueId Follower::storage_of(ValueId value) const {
  while (const UseId use = aliased_use(graph_, value)) value = graph_.value(use);
  return value;
}

bool Follower::written(ValueId value) const {
  return std::ranges::count(writes_, storage_of(value), &Write::storage) > 0;
}

std::pair<TermId, bool> Follower::path_to(ValueId value) {
  Key key = domain_.terms.opaque("path");
  AxisSet varies = 0;
  bool certain = true;
  for (UseId use; (use = aliased_use(graph_, value)); value = graph_.value(use)) {
    const NodeId node = graph_.definition(value);
    const Operator& op = graph_.op(node);
    if (op.traits.waits || (graph_.parameter(use).kind.written && !op.traits.strided)) continue;
    certain = certain && op.traits.view;
    key << domain_.terms.literal(op.name) << graph_.result_index(value);
    const Invocation::Literal arguments = literal(graph_.arguments(node));
    key << arguments.key;
    varies |= arguments.varies;
    for (const UseId other : graph_.operands(node)) {
      if (other == use) continue;
      const Placed& operand = held(graph_.value(other)).traced.placed;
      key << domain_.key(operand);
      varies |= domain_.depends(operand);
    }
  }
  return {domain_.terms.intern(key, varies), certain};
}

const Traced& Follower::read(ValueId value) {
  Held& own = held(value);
  if (own.writes == writes_.size()) return own.traced;
  const ValueId storage = storage_of(value);
  for (; own.writes < writes_.size(); ++own.writes) {
    const Write& write = writes_[own.writes];
    if (write.storage != storage) continue;
    const auto [path, certain] = path_to(value);
    const TermId target = path_to(write.target).first;
    if (certain && path == target) {
      own.traced = write.content;
      continue;
    }
    const Placed& before = own.traced.placed;
    const Key key = domain_.terms.opaque("overwritten")
                    << domain_.key(before) << path << target << domain_.key(write.content.placed);
    const AxisSet varies = domain_.depends(before) | domain_.depends(write.content.placed) |
                           domain_.terms.varies(path) | domain_.terms.varies(target);
    own.traced.placed = domain_.leaf(key, varies & ~only(kMicroBatches), before.own_shape());
    own.traced.follow(write.content);
  }
  return own.traced;
}

Placed Follower::interpret_with(const Term& meaning, ValueId value, const Placed& content) {
  Held before = std::exchange(held(value), {{content}, writes_.size()});
  Visit visit{graph_.definition(value)};
  Placed result = interpret(meaning, visit);
  held(value) = std::move(before);
  return result;
}

}  // namespace regraft::impl::proof
