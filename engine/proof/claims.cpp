#include "proof/claims.hpp"

#include <algorithm>

namespace regraft::impl::proof {
namespace {

constexpr std::size_t kAtTheEnd = SIZE_MAX;

bool is_parameter(const Graph& graph, ValueId value) {
  return graph.op(graph.definition(value)).role == Role::param;
}

std::vector<ValueId> sources(const Graph& graph) {
  std::vector<ValueId> all;
  for (const NodeId node : graph.nodes()) {
    const Role role = graph.op(node).role;
    if (role == Role::param || role == Role::input) all.push_back(graph.result(node));
  }
  return all;
}

/// The definition of what a `return` or a `grad` line takes in that place.
NodeId giver(const Graph& graph, NodeId end, std::size_t index) {
  const Term given = graph.op(end).role == Role::grad ? graph.argument(end, 1)
                                                      : graph.argument(end, 0).as<List>()[index];
  return given.is<ValueId>() ? graph.definition(given.as<ValueId>()) : end;
}

}  // namespace

std::string source_name(const Graph& graph, ValueId source) {
  return is_parameter(graph, source) ? graph.argument(graph.definition(source), 0).as<std::string>()
                                     : concat("%", graph.name(source));
}

std::optional<Placed> as_placed(Follower& program, ValueId source, const Placed& whole,
                                bool sharded) {
  if (!is_parameter(program.graph(), source)) return whole;
  const Term meaning = program.facts().ask(program.graph(), "placement_of", {source, sharded});
  if (meaning.is<None>()) return std::nullopt;
  if (meaning.is<Unknown>()) throw Obstacle("its tags say no placement");
  return program.interpret_with(meaning, source, whole);
}

Claims::Claims(Proof& proof, Follower& original, bool averaged)
    : proof_(proof), domain_(proof.domain), original_(original), averaged_(averaged) {
  for (const auto& [source, end] : original.gradients()) {
    if (!is_parameter(original.graph(), source)) continue;
    proof.suspects.note_original(mean(end.value.placed, domain_.mesh.batches),
                                 "mean gradient of " + source_name(original.graph(), source));
  }
}

Placed Claims::mean(const Placed& value, AxisSet axes) {
  return domain_.over(domain_.total(value, axes), domain_.number(Extent{domain_.mesh.size(axes)}));
}

std::optional<Failure> Claims::check(std::deque<Follower>& stages) {
  for (Follower& stage : stages) check_outputs(stage);
  for (Follower& stage : stages) check_deferred(stage);
  for (const ValueId source : sources(original_.graph())) check_gradient(stages, source);
  check_changes(stages);
  return failure_;
}

void Claims::fail(std::string subject, Doubt doubt) {
  if (!failure_ || doubt.number < failure_->doubt.number)
    failure_ = Failure{std::move(subject), std::move(doubt)};
}

void Claims::fail(std::string subject, Follower& stage, NodeId end, const Traced& found,
                  const Placed& wanted, const std::string& likeness) {
  const Placed& value = found.placed;
  Placed rescaled = value;
  rescaled.view.scale = wanted.view.scale;
  const auto ratio = proof_.suspects.ratio(value.view.scale, wanted.view.scale);
  const bool related = ratio && value.view.term == wanted.view.term;
  std::string cause = likeness;
  if (related && same(rescaled, wanted)) {
    cause = concat("it is ", *ratio, " times what it should be");
  } else if (related && value.partial != 0) {
    cause = concat("it is still one term of a sum over ", domain_.mesh.text(value.partial));
  } else if (related && value.divided() != wanted.divided()) {
    const auto how = [this](const Placed& x) {
      return x.divided() == 0 ? "whole" : "divided along " + domain_.mesh.text(x.divided());
    };
    cause = concat("it is ", how(value), ", and should be ", how(wanted));
  } else if (related && !found.doubt) {
    cause = "it has the right elements in other places, or on other ranks";
  }
  if (cause.empty() && found.doubt) return fail(std::move(subject), *found.doubt);
  if (cause.empty()) cause = "it is not known to be what the original gives here";
  fail(std::move(subject), {found.reduced.value_or(stage.site(end)), cause,
                            found.doubt ? found.doubt->number : kAtTheEnd});
}

void Claims::check_outputs(Follower& stage) {
  const auto& wanted = original_.outputs();
  const auto& found = stage.outputs();
  if (found.size() != wanted.size())
    return fail("the outputs",
                {stage.site(stage.graph().last()), "they are not as many as the original's"});
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (same(found[i].value.placed, wanted[i].value.placed)) continue;
    fail(concat("output ", i), stage, giver(stage.graph(), found[i].node, i), found[i].value,
         wanted[i].value.placed);
  }
}

std::string Claims::missing_mean(Follower& stage, ValueId parameter, const Placed& found) {
  const Placed& own = original_.gradients().at(parameter).value.placed;
  const AxisSet all = domain_.mesh.batches;
  for (AxisSet missing = all; missing != 0; missing = (missing - 1) & all) {
    const View partly = mean(own, all & ~missing).view;
    if (partly.term == found.view.term && proof_.suspects.ratio(partly.scale, found.view.scale) &&
        (domain_.terms.varies(found.view) & missing) != 0) {
      const bool placed = stage.facts().ask(stage.graph(), "is_placed", {parameter}) == Term(true);
      return concat("it is not averaged over ", domain_.mesh.text(missing),
                    placed ? "" : ", and no set places the parameter");
    }
  }
  return "";
}

void Claims::check_gradient(std::deque<Follower>& stages, ValueId source) {
  const std::string name = source_name(original_.graph(), source);
  const std::string subject = "the gradient of " + name;
  const auto original = original_.gradients().find(source);
  const bool parameter = is_parameter(original_.graph(), source);
  for (Follower& stage : stages) {
    const auto found = stage.gradients().find(source);
    const bool given = found != stage.gradients().end();
    if (given != (original != original_.gradients().end())) {
      return fail(subject,
                  {stage.site(given ? found->second.node : stage.graph().definition(source)),
                   given ? "the original has none" : "it has none", kAtTheEnd});
    }
    if (!given) continue;
    const Placed& own = original->second.value.placed;
    const auto wanted = as_placed(stage, source, parameter ? mean(own, domain_.mesh.batches) : own);
    if (!wanted) continue;
    Traced gradient = found->second.value;
    const NodeId end = giver(stage.graph(), found->second.node, 0);
    const auto& all = stage.deferred();
    if (const auto sum = std::ranges::find(all, name, &Follower::Deferred::name);
        sum != all.end()) {
      View& view = gradient.placed.view;
      const bool marked = std::ranges::count(view.scale.powers, sum->mark.powers.front()) > 0;
      if (sum->taken ? !marked && view.term != kZeros
                     : view.scale != sum->mark || view.term != kOnes) {
        fail(subject,
             {stage.site(sum->term.node), "its result does not become the gradient", kAtTheEnd});
        continue;
      }
      if (!sum->taken) continue;
      if (marked) view.scale = view.scale / sum->mark;
    }
    const Placed& value = gradient.placed;
    if (same(value, *wanted) ||
        (parameter && !averaged_ && same(value, *as_placed(stage, source, own))))
      continue;
    fail(subject, stage, end, gradient, *wanted,
         parameter ? missing_mean(stage, source, value) : "");
  }
}

// The step that holds a gradient and the step that sends it are proved apart. They fit together as
// both keep one promise: what joins the sum has the right mean over all ranks that have that part.
void Claims::check_deferred(Follower& stage) {
  const Graph& graph = original_.graph();
  std::map<std::string, ValueId> parameters;
  for (const auto& [source, end] : original_.gradients()) {
    if (is_parameter(graph, source)) parameters[source_name(graph, source)] = source;
  }
  for (const auto& [name, end, taken, mark] : stage.deferred()) {
    const std::string subject = "the accumulated gradient of " + name;
    const auto source = parameters.extract(name);
    if (!source) {
      fail(subject, {stage.site(end.node), "no parameter of that name has a gradient left to add",
                     kAtTheEnd});
      continue;
    }
    const Placed& own = original_.gradients().at(source.mapped()).value.placed;
    const auto wanted = as_placed(stage, source.mapped(), mean(own, domain_.mesh.batches), false);
    if (!wanted) continue;
    const AxisSet holders = (only(static_cast<Axis>(domain_.mesh.names.size())) - 1) &
                            ~wanted->divided() & ~domain_.mesh.stages;
    const Traced found{mean(end.value.placed, holders), end.value.doubt};
    if (!same(found.placed, *wanted)) fail(subject, stage, end.node, found, *wanted);
  }
}

void Claims::check_changes(std::deque<Follower>& stages) {
  for (const ValueId source : sources(original_.graph())) {
    for (Follower& stage : stages) {
      if (!original_.written(source) && !stage.written(source)) continue;
      const auto wanted = as_placed(stage, source, original_.read(source).placed);
      if (!wanted || same(stage.read(source).placed, *wanted)) continue;
      fail("what the step leaves in " + source_name(original_.graph(), source), stage,
           stage.graph().definition(source), stage.read(source), *wanted);
    }
  }
  // One stage may have all the effects of a class, while the others have none.
  auto changed = original_.states();
  for (const Follower& stage : stages) changed.insert(stage.states().begin(), stage.states().end());
  for (const auto& entry : changed) {
    const Follower::StateName& name = entry.first;
    const Placed wanted = original_.state(name).placed;
    const auto agrees = [&](Follower& stage) { return same(stage.state(name).placed, wanted); };
    const bool done = std::ranges::any_of(stages, agrees);
    for (Follower& stage : stages) {
      if (agrees(stage) || (done && !stage.states().contains(name))) continue;
      fail(concat("the hidden state '", name.first, "'"), stage, stage.graph().last(),
           stage.state(name), wanted);
    }
  }
}

}  // namespace regraft::impl::proof
