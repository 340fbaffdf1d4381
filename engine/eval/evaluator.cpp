#include "eval/evaluator.hpp"

#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <utility>

#include "analysis/equal_views.hpp"
#include "eval/work_limit.hpp"
#include "ir/kinds.hpp"
#include "ir/text.hpp"

namespace regraft::impl {
namespace {

/// One match may do this much work, plus so much for each node of the graph.
constexpr std::size_t kBaseWork = 5'000'000;
constexpr std::size_t kWorkPerNode = 100;
/// Terms share their parts, so a few steps could make one that takes for ever to compare or print.
constexpr Bulk kLargestTerm{.parts = 10'000'000, .depth = 1000};

using Terms = boost::container::small_vector<Term, 8>;

Term to_term(Outcome outcome) {
  return outcome == Outcome::undecided ? Term(Unknown()) : Term(outcome == Outcome::yes);
}

[[noreturn]] void overworked(Where where) {
  throw Fault(where, "one match is doing too much work here");
}

/// Whether the step that handles the term pays for it too, as it does for nearly all.
inline bool is_slight(const Term& term) {
  constexpr std::size_t kFewItems = 8;
  constexpr std::size_t kFewCharacters = 100;
  const auto is_atom = [](const Term& item) { return item.identity() == nullptr; };
  if (is_atom(term)) return true;
  if (const auto* text = term.get<std::string>()) return text->size() <= kFewCharacters;
  if (const auto* word = term.get<Word>()) return word->parameters.empty();
  const auto* items = term.get<List>();
  return items != nullptr && items->size() <= kFewItems && std::ranges::all_of(*items, is_atom);
}

std::size_t checked_parts(const Term& term, Where where) {
  const Bulk bulk = bulk_of(term, kLargestTerm.parts);
  if (bulk.parts > kLargestTerm.parts)
    throw Fault(where, concat("this has over ", kLargestTerm.parts, " items and characters"));
  if (bulk.depth > kLargestTerm.depth)
    throw Fault(where, concat("this is nested over ", kLargestTerm.depth, " deep"));
  return bulk.parts;
}

bool unpack(const Step& step, Frame frame) {
  const auto* items = frame[step.slot].get<List>();
  if (items == nullptr || items->size() < step.count) return false;
  if (!step.open && items->size() != step.count) return false;
  const auto rest = items->begin() + static_cast<std::ptrdiff_t>(step.count);
  std::copy(items->begin(), rest, frame.begin() + step.first);
  if (step.binds_rest) frame[step.first + step.count] = List(rest, items->end());
  return true;
}

bool can_commute(const Operator& op, Frame arguments) {
  if (!op.traits.commutative || arguments[0] == arguments[1]) return false;
  for (std::size_t i = 2; i < op.parameters.size(); ++i) {
    if (op.parameters[i].fallback != arguments[i]) return false;
  }
  return true;
}

}  // namespace

void Evaluator::restart() {
  matched_.clear();
  budget_ = kBaseWork + (kWorkPerNode * context_.graph.size());
}

Outcome Evaluator::condition(const Code& code, Frame frame) {
  const Term term = evaluate(code, frame);
  if (const auto* holds = term.get<bool>()) return *holds ? Outcome::yes : Outcome::no;
  if (term.is<Unknown>()) return Outcome::undecided;
  throw Fault(code.where, Misuse("true or false", term, context_.graph).what());
}

Term Evaluator::compute(const Code& code, Frame frame) try {
  spend(1, code.where);
  return apply(code, frame);
} catch (const Misuse& error) {
  throw Fault(code.where, error.what());
} catch (const ArithmeticError& error) {
  throw ArithmeticFault(code.where, error.what());
}

Term Evaluator::apply(const Code& code, Frame frame) {
  using enum Code::Form;
  const auto holds = [&](std::size_t operand) { return condition(code.operands[operand], frame); };
  const auto operands = [&](std::size_t room) {
    Terms all;
    for (const Code& operand : code.operands) all.push_back(evaluate(operand, frame));
    all.resize(std::max(room, all.size()));
    return all;
  };
  switch (code.form) {
    case builtin: return call_builtin(code, frame);
    case function: {
      Terms inner = operands(code.function->frame_size);
      const Frame arguments(inner.data(), inner.size());
      return code.function->native ? call_native(code, arguments)
                                   : evaluate(code.function->body, arguments);
    }
    case word: {
      List parameters = evaluate_all(code, frame);
      for (Term& parameter : parameters) {
        parameter = known_size(context_.graph, parameter);
        if (parameter.is<Unknown>() || parameter.is<ValueId>()) return Unknown();
      }
      return weighed(Word{code.value.as<Word>().name, std::move(parameters)}, code.where);
    }
    case build:
    case nest:
    case unnest:
    case call: return make_node(code, frame);
    case list: return weighed(evaluate_all(code, frame), code.where);
    case both: {
      const Outcome left = holds(0);
      return to_term(left == Outcome::no ? left : std::min(left, holds(1)));
    }
    case either: {
      const Outcome left = holds(0);
      return to_term(left == Outcome::yes ? left : std::max(left, holds(1)));
    }
    case conditional: {
      const Outcome choice = holds(1);
      if (choice == Outcome::undecided) return Unknown();
      return evaluate(code.operands[choice == Outcome::yes ? 0 : 2], frame);
    }
    case comprehension: return collect(code, frame);
    case fold: return accumulate(code, frame);
    case test: return to_term(search(code.steps, frame, [] { return Outcome::yes; }));
    case let: {
      Term result = Unknown();
      search(code.steps, frame, [&] {
        result = evaluate(code.operands[0], frame);
        return Outcome::yes;
      });
      return result;
    }
    default: return evaluate(code, frame);
  }
}

/// An annotation only describes the node, so the sizes that it reads decide nothing.
Term Evaluator::make_node(const Code& code, Frame frame) {
  Terms given;
  for (const Code& operand : code.operands) {
    const bool annotates = code.op != nullptr && given.size() == code.op->parameters.size();
    Observations* const observations = annotates ? context_.observations : nullptr;
    const std::size_t read = observations != nullptr ? observations->sizes.size() : 0;
    given.push_back(evaluate(operand, frame));
    weigh(given.back(), operand.where);
    if (observations != nullptr) observations->sizes.resize(read);
  }
  return builder_(code, {given.data(), given.size()});
}

Term Evaluator::collect(const Code& code, Frame frame) {
  List items;
  Outcome goes_on = Outcome::yes;
  const Outcome outcome = search(code.steps, frame, [&] {
    if (code.value == Term(true)) {
      spend(items.size(), code.where);
      frame[code.slot] = items;
    }
    if (code.operands.size() > 1) goes_on = condition(code.operands[1], frame);
    if (goes_on != Outcome::yes) return Outcome::yes;
    items.push_back(evaluate(code.operands[0], frame));
    return Outcome::no;
  });
  const bool known = outcome != Outcome::undecided && goes_on != Outcome::undecided;
  return known ? weighed(std::move(items), code.where) : Unknown();
}

Term Evaluator::accumulate(const Code& code, Frame frame) {
  frame[code.slot] = evaluate(code.operands[1], frame);
  const Outcome outcome = search(code.steps, frame, [&] {
    frame[code.slot] = evaluate(code.operands[0], frame);
    return Outcome::no;
  });
  return outcome == Outcome::undecided ? Unknown() : frame[code.slot];
}

List Evaluator::evaluate_all(const Code& code, Frame frame) {
  List all;
  all.reserve(code.operands.size());
  for (const Code& operand : code.operands) all.push_back(evaluate(operand, frame));
  return all;
}

Term Evaluator::call_builtin(const Code& code, Frame frame) {
  std::array<Term, Builtin::kMostArguments> arguments;
  for (std::size_t i = 0; i < code.operands.size(); ++i) {
    arguments.at(i) = evaluate(code.operands[i], frame);
    if (arguments[i].identity() != nullptr && !code.builtin->peeks) weigh(arguments[i], code.where);
    if (arguments[i].is<Unknown>() && !code.builtin->takes_unknown) return Unknown();
  }
  Term result = code.builtin->apply(Call(context_, arguments));
  if (result.identity() == nullptr) return result;
  if (const auto* items = result.get<List>()) spend(items->size(), code.where);
  if (const auto* text = result.get<std::string>()) spend(text->size(), code.where);
  weigh(result, code.where);
  return result;
}

/// Nothing tells what the host looks at, so it is taken to read every size that it is given.
Term Evaluator::call_native(const Code& code, Frame arguments) {
  if (std::ranges::any_of(arguments, &Term::is<Unknown>)) return Unknown();
  const Call call(context_, arguments);
  for (const Term& argument : arguments) {
    weigh(argument, code.where);
    call.reads_sizes(argument);
  }
  try {
    return code.function->native(call);
  } catch (const Error& error) {
    throw Fault(code.where, concat("'", code.where, "' failed: ",
                                   join(error.diagnostics(), "; ", &Diagnostic::message)));
  }
}

inline void Evaluator::spend(std::size_t work, Where where) {
  if (work > budget_) overworked(where);
  budget_ -= work;
  if (context_.work_limit != nullptr) context_.work_limit->spend(work);
}

inline void Evaluator::weigh(const Term& term, Where where) const {
  if (is_slight(term)) return;
  const std::size_t parts = checked_parts(term, where);
  if (context_.work_limit != nullptr) context_.work_limit->spend(parts);
}

Term Evaluator::weighed(Term term, Where where) const {
  weigh(term, where);
  return term;
}

Outcome Evaluator::search(std::span<const Step> steps, Frame frame, Continuation accept) {
  for (; !steps.empty(); steps = steps.subspan(1)) {
    const Step& step = steps.front();
    switch (step.form) {
      case Step::Form::call: return try_call(steps, frame, accept);
      case Step::Form::each: return try_each(steps, frame, accept);
      case Step::Form::before:
      case Step::Form::after: return try_nodes(steps, frame, accept);
      case Step::Form::choice: return try_choice(steps, frame, accept);
      case Step::Form::equals:
        if (!equals(step, frame)) return Outcome::no;
        break;
      case Step::Form::unpack:
        if (!unpack(step, frame)) return Outcome::no;
        if (step.binds_rest) weigh(frame[step.first + step.count], step.code.where);
        break;
      case Step::Form::where:
        if (const Outcome holds = condition(step.code, frame); holds != Outcome::yes) return holds;
        break;
      case Step::Form::let:
        frame[step.slot] = evaluate(step.code, frame);
        if (frame[step.slot].is<Unknown>()) return Outcome::undecided;
        break;
    }
  }
  return accept();
}

Outcome Evaluator::try_call(std::span<const Step> steps, Frame frame, Continuation accept) {
  const Step& step = steps.front();
  const Graph& graph = context_.graph;
  const Term& subject = frame[step.slot];
  const NodeId node = node_of(graph, subject);
  if (!node || &graph.op(node) != step.op) return Outcome::no;
  if (step.result &&
      (!subject.is<ValueId>() || graph.result_index(subject.as<ValueId>()) != step.result)) {
    return Outcome::no;
  }
  spend(1, step.code.where);
  const Frame arguments = frame.subspan(step.first, step.op->parameters.size());
  for (const Step::Load& load : step.loads) {
    Term& argument = arguments[load.parameter];
    argument = graph.argument(node, load.parameter);
    if (load.dimension) argument = canonical_argument(graph, node, load.parameter, argument);
  }
  matched_.push_back(node);
  Outcome outcome = search(steps.subspan(1), frame, accept);
  if (outcome != Outcome::yes && can_commute(*step.op, arguments)) {
    std::swap(arguments[0], arguments[1]);
    outcome = std::max(outcome, search(steps.subspan(1), frame, accept));
  }
  matched_.pop_back();
  return outcome;
}

Outcome Evaluator::try_each(std::span<const Step> steps, Frame frame, Continuation accept) {
  const Step& step = steps.front();
  const Term items = evaluate(step.code, frame);
  if (items.is<Unknown>()) return Outcome::undecided;
  if (!items.is<List>())
    throw Fault(step.code.where, Misuse("a list", items, context_.graph).what());
  Outcome outcome = Outcome::no;
  for (const Term& item : items.as<List>()) {
    spend(1, step.code.where);
    frame[step.slot] = item;
    outcome = std::max(outcome, search(steps.subspan(1), frame, accept));
    if (outcome == Outcome::yes || (outcome == Outcome::undecided && step.in_order)) break;
  }
  return outcome;
}

Outcome Evaluator::try_nodes(std::span<const Step> steps, Frame frame, Continuation accept) {
  const Step& step = steps.front();
  const Graph& graph = context_.graph;
  const Term start = evaluate(step.code, frame);
  if (start.is<Unknown>()) return Outcome::undecided;
  NodeId node = node_of(graph, start);
  if (!node) throw Fault(step.code.where, Misuse("a node, a value or a use", start, graph).what());
  if (graph.erased(node)) return Outcome::undecided;
  Outcome outcome = Outcome::no;
  while (outcome == Outcome::no &&
         (node = step.form == Step::Form::before ? graph.previous(node) : graph.next(node))) {
    spend(1, step.code.where);
    frame[step.slot] = handle(graph, node);
    outcome = search(steps.subspan(1), frame, accept);
  }
  return outcome;
}

Outcome Evaluator::try_choice(std::span<const Step> steps, Frame frame, Continuation accept) {
  const auto rest = [&] { return search(steps.subspan(1), frame, accept); };
  Outcome outcome = Outcome::no;
  for (const std::vector<Step>& branch : steps.front().branches) {
    spend(1, steps.front().code.where);
    outcome = std::max(outcome, search(branch, frame, rest));
    if (outcome == Outcome::yes) break;
  }
  return outcome;
}

bool Evaluator::equals(const Step& step, Frame frame) {
  Term expected = evaluate(step.code, frame);
  if (step.dimension) {
    const NodeId node = node_of(context_.graph, frame[step.dimension->node]);
    expected = canonical_argument(context_.graph, node, step.dimension->parameter, expected);
  }
  weigh(expected, step.code.where);
  const Term& found = frame[step.slot];
  if (found == expected) return true;
  if (step.tolerance > 0)
    return close(context_.graph, found, expected, step.tolerance) == Term(true);
  return found.is<ValueId>() && expected.is<ValueId>() && context_.aliasing != nullptr &&
         are_equal_views(context_.graph, *context_.aliasing, found.as<ValueId>(),
                         expected.as<ValueId>());
}

}  // namespace regraft::impl
