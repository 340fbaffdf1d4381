#include "rewrite/evaluator.hpp"

#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <utility>

#include "ir/kinds.hpp"

namespace regraft {
namespace {

/// Runs `body`, and blames what goes wrong in it on `code`.
auto blaming(const Code& code, const auto& body) {
  try {
    return body();
  } catch (const Misuse& error) {
    throw Fault(code.where, error.what());
  } catch (const ArithmeticError& error) {
    throw Fault(code.where, error.what());
  }
}

bool unpack(const Step& step, Frame frame) {
  const auto* items = frame[step.slot].get<List>();
  if (items == nullptr || items->size() < step.count) return false;
  if (!step.open && items->size() != step.count) return false;
  const auto rest = items->begin() + static_cast<std::ptrdiff_t>(step.count);
  std::copy(items->begin(), rest, frame.begin() + step.first);
  if (step.open) frame[step.first + step.count] = List(rest, items->end());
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

Term Evaluator::evaluate(const Code& code, Frame frame) const {
  if (code.form == Code::Form::constant) return code.value;
  if (code.form == Code::Form::variable) return frame[code.slot];
  return blaming(code, [&] { return apply(code, frame); });
}

Term Evaluator::condition(const Code& code, Frame frame) const {
  return blaming(code, [&]() -> Term { return truth(scene_.graph, evaluate(code, frame)); });
}

Term Evaluator::apply(const Code& code, Frame frame) const {
  using enum Code::Form;
  const auto holds = [&](std::size_t operand) { return condition(code.operands[operand], frame); };
  switch (code.form) {
    case builtin: return call_builtin(code, frame);
    case function: {
      boost::container::small_vector<Term, 8> inner(code.function->frame_size);
      for (std::size_t i = 0; i < code.operands.size(); ++i)
        inner[i] = evaluate(code.operands[i], frame);
      return evaluate(code.function->body, {inner.data(), inner.size()});
    }
    case word: {
      List parameters = evaluate_all(code, frame);
      for (Term& parameter : parameters) {
        parameter = known_size(scene_.graph, parameter);
        if (parameter.is<Unknown>() || parameter.is<ValueId>()) return Unknown();
      }
      return Word{code.value.as<Word>().name, std::move(parameters)};
    }
    case build: return builder_(code, evaluate_all(code, frame));
    case list: return evaluate_all(code, frame);
    case both: {
      const Term left = holds(0);
      return left == Term(false) ? left : regraft::both(left, holds(1));
    }
    case either: {
      const Term left = holds(0);
      return left == Term(true) ? left : regraft::either(left, holds(1));
    }
    case conditional: {
      const Term choice = holds(1);
      return choice.is<bool>() ? evaluate(code.operands[choice.as<bool>() ? 0 : 2], frame) : choice;
    }
    case comprehension: {
      List items;
      const Term outcome = search(code.steps, frame, [&] {
        items.push_back(evaluate(code.operands[0], frame));
        return false;
      });
      return outcome.is<Unknown>() ? outcome : Term(std::move(items));
    }
    case test: return search(code.steps, frame, [] { return true; });
    default: return evaluate(code, frame);
  }
}

List Evaluator::evaluate_all(const Code& code, Frame frame) const {
  List all;
  all.reserve(code.operands.size());
  for (const Code& operand : code.operands) all.push_back(evaluate(operand, frame));
  return all;
}

Term Evaluator::call_builtin(const Code& code, Frame frame) const {
  std::array<Term, 3> arguments;
  for (std::size_t i = 0; i < code.operands.size(); ++i) {
    arguments.at(i) = evaluate(code.operands[i], frame);
    if (arguments[i].is<Unknown>() && !code.builtin->takes_unknown) return Unknown();
  }
  return code.builtin->apply(Call(scene_, arguments));
}

Term Evaluator::search(std::span<const Step> steps, Frame frame,
                       const std::function<bool()>& accept) const {
  for (; !steps.empty(); steps = steps.subspan(1)) {
    const Step& step = steps.front();
    switch (step.form) {
      case Step::Form::call: return try_call(steps, frame, accept);
      case Step::Form::each: return try_each(steps, frame, accept);
      case Step::Form::equals:
        if (!equals(step, frame)) return false;
        break;
      case Step::Form::unpack:
        if (!unpack(step, frame)) return false;
        break;
      case Step::Form::where:
        if (Term holds = condition(step.code, frame); holds != Term(true)) return holds;
        break;
      case Step::Form::let:
        frame[step.slot] = evaluate(step.code, frame);
        if (frame[step.slot].is<Unknown>()) return Unknown();
        break;
    }
  }
  return accept();
}

Term Evaluator::try_call(std::span<const Step> steps, Frame frame,
                         const std::function<bool()>& accept) const {
  const Step& step = steps.front();
  const Graph& graph = scene_.graph;
  const Term& subject = frame[step.slot];
  const NodeId node = node_of(graph, subject);
  if (!node || &graph.op(node) != step.op) return false;
  if (step.result &&
      (!subject.is<ValueId>() || graph.result_index(subject.as<ValueId>()) != step.result)) {
    return false;
  }
  const Frame arguments = frame.subspan(step.first, step.op->parameters.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = canonical_argument(graph, node, i, graph.argument(node, i));
  }
  Term outcome = search(steps.subspan(1), frame, accept);
  if (outcome == Term(true) || !can_commute(*step.op, arguments)) return outcome;
  std::swap(arguments[0], arguments[1]);
  return either(outcome, search(steps.subspan(1), frame, accept));
}

Term Evaluator::try_each(std::span<const Step> steps, Frame frame,
                         const std::function<bool()>& accept) const {
  const Step& step = steps.front();
  const Term items = evaluate(step.code, frame);
  if (items.is<Unknown>()) return Unknown();
  if (!items.is<List>()) throw Fault(step.code.where, Misuse("a list", items, scene_.graph).what());
  Term outcome = false;
  for (const Term& item : items.as<List>()) {
    frame[step.slot] = item;
    outcome = either(outcome, search(steps.subspan(1), frame, accept));
    if (outcome == Term(true)) break;
  }
  return outcome;
}

bool Evaluator::equals(const Step& step, Frame frame) const {
  Term expected = evaluate(step.code, frame);
  if (step.dimension) {
    const NodeId node = node_of(scene_.graph, frame[step.dimension->node]);
    expected = canonical_argument(scene_.graph, node, step.dimension->parameter, expected);
  }
  return frame[step.slot] == expected;
}

}  // namespace regraft
