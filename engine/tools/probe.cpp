// The probe runs the evaluator on one step at a time, so the matcher itself pays nothing for it.
#include "tools/probe.hpp"

#include <utility>

#include "ir/text.hpp"
#include "tools/evidence.hpp"

namespace regraft::impl {

Probe::Probe(const Rule& rule, Workspace& workspace)
    : rule_(rule),
      graph_(workspace.graph),
      firing_(
          workspace,
          [this](const Rule& /*rule*/, NodeId /*node*/, std::string_view why) {
            if (refusal_.empty()) refusal_ = why;
          },
          Firing::Mode::rehearsal),
      evaluator_(workspace.context()),
      frame_(rule.frame_size),
      arguments_(rule.frame_size) {}

std::vector<NodeId> Probe::rehearse(NodeId node) try {
  refusal_.clear();
  return firing_.attempt(rule_, node) ? firing_.journal().matched : std::vector<NodeId>();
} catch (const Raised&) {
  return {node};
} catch (const Fault& fault) {  // it may never be asked about this graph in earnest
  refusal_ = fault.what();
  return {};
}

std::optional<Miss> Probe::miss(NodeId node) {
  if (!rehearse(node).empty()) return std::nullopt;
  if (!refusal_.empty()) {
    return Miss{Miss::kWholeMatch, rule_.where,
                "it matches, but the engine refuses it: " + refusal_,
                "the manual's \"What no rule can break\" lists the guarantees"};
  }
  const bool has_result = rule_.root_result && *rule_.root_result < graph_.result_count(node);
  frame_[Rule::kRoot] = has_result ? graph_.result(node, *rule_.root_result) : handle(graph_, node);
  furthest_.reset();
  matched_ = false;
  evaluator_.restart();
  walk(rule_.steps, 0, [this](std::size_t /*progress*/) { matched_ = true; });
  if (matched_) return Miss{Miss::kWholeMatch, rule_.where, "it matches, but changes nothing"};
  return std::move(furthest_);
}

void Probe::walk(std::span<const Step> steps, std::size_t progress, const Next& next) {
  if (steps.empty()) {
    next(progress);
    return;
  }
  const Step& step = steps.front();
  const Next rest = [&](std::size_t reached) { walk(steps.subspan(1), reached, next); };
  for (const auto& branch : step.branches) walk(branch, progress, rest);
  if (step.form == Step::Form::choice) return;

  bool passed = false;
  evaluator_.search(steps.first(1), frame_, [&] {
    passed = true;
    for (const Step::Load& load : step.loads) {
      arguments_[step.first + load.parameter] = {node_of(graph_, frame_[step.slot]),
                                                 &step.op->parameters[load.parameter]};
    }
    rest(progress + (step.form == Step::Form::let ? 0 : 2));
    return Outcome::no;
  });
  // Of a commutative call's two orders, the one that found a wrong operator beats the one that
  // found none.
  const NodeId found =
      step.form == Step::Form::call ? node_of(graph_, frame_[step.slot]) : NodeId();
  if (found && graph_.op(found).role == Role::call) ++progress;
  if (passed || (furthest_ && furthest_->progress >= progress)) return;
  furthest_ = failure(step);
  furthest_->progress = progress;
}

Miss Probe::failure(const Step& step) {
  const Code& code = step.code;
  switch (step.form) {
    case Step::Form::call: return wrong_operator(step);
    case Step::Form::equals: return unequal(step);
    case Step::Form::where: return unmet(code);
    case Step::Form::unpack:
      return {.where = code.text,
              .cause = concat(subject(step.slot), ", not a list of ", step.open ? "at least " : "",
                              counted(step.count, "item"))};
    default:
      return {.where = code.text,
              .cause = evaluator_.evaluate(code, frame_).is<Unknown>() ? "this has no known value"
                                                                       : "this list is empty",
              .evidence = evidence(code, graph_, evaluator_, frame_)};
  }
}

Miss Probe::wrong_operator(const Step& step) const {
  const Term& found = frame_[step.slot];
  const NodeId node = node_of(graph_, found);
  const bool root = step.slot == Rule::kRoot;
  std::string cause = root ? "the node" : subject(step.slot) + ", which";
  if (!node) {
    cause += " is no result of " + step.op->name;
  } else if (&graph_.op(node) != step.op) {
    cause += concat(root ? " is " : " comes from ", graph_.op(node).name, ", not ", step.op->name);
  } else {
    cause += concat(" is not result ", *step.result, " of ", step.op->name);
  }
  return {.where = step.code.text, .cause = cause, .remote = root};
}

Miss Probe::unequal(const Step& step) {
  const Code& code = step.code;
  const Term wanted = evaluator_.evaluate(code, frame_);
  const std::string found = subject(step.slot);
  if (code.text.empty()) {
    return {.where = code.where,
            .cause = concat(found, ", but the pattern leaves it at its default, ",
                            shown(graph_, wanted)),
            .hint = "give the argument, or end the pattern's arguments with '..'"};
  }
  if (code.form == Code::Form::variable) {
    return {.where = code.text,
            .cause = concat(found, ", but '", code.text, "' is already ", shown(graph_, wanted))};
  }
  if (step.tolerance > 0) {
    return {.where = code.text,
            .cause = concat(found, ", not near ", shown(graph_, wanted)),
            .hint = concat("the tolerance is ", to_string(Term(step.tolerance)))};
  }
  const Term& given = frame_[step.slot];
  const bool same_number = !given.is<List>() && equal(graph_, given, wanted) == Term(true);
  return {
      .where = code.text,
      .cause = concat(found, ", not ", shown(graph_, wanted)),
      .hint = same_number ? "1 and 1.0 differ in a pattern; a condition with == takes both" : ""};
}

Miss Probe::unmet(const Code& condition) {
  const Code& part = culprit(condition, evaluator_, frame_);
  const bool unknown = evaluator_.condition(part, frame_) == Outcome::undecided;
  return {.where = part.text.empty() ? rule_.where : part.text,
          .cause = unknown ? "this condition cannot be proved" : "this condition is false",
          .hint = unknown ? "a condition must hold whatever the symbolic sizes are" : "",
          .evidence = evidence(part, graph_, evaluator_, frame_),
          .held = part.text.empty() || condition.text.empty()
                      ? 0
                      : static_cast<std::size_t>(part.text.data() - condition.text.data())};
}

/// As in "argument 'other' of %y is %s".
std::string Probe::subject(Slot slot) const {
  const auto& [node, parameter] = arguments_[slot];
  const std::string content = shown(graph_, frame_[slot]);
  if (parameter == nullptr) return "this is " + content;
  return concat("argument '", parameter->name, "' of ", describe(graph_, node), " is ", content);
}

}  // namespace regraft::impl
