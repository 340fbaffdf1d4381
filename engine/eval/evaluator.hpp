// Runs checked expressions and matches on one graph.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "eval/builtins.hpp"
#include "eval/function_ref.hpp"
#include "eval/program.hpp"

namespace regraft::impl {

using Frame = std::span<Term>;

/// Ordered, so that the outcome of several tries is their maximum.
enum class Outcome : std::uint8_t { no, undecided, yes };

/// Overflow, or a symbolic size past its limit.
struct ArithmeticFault : Fault {
  using Fault::Fault;
};

class Evaluator {
 public:
  /// Makes the nodes or the graph for a `build`, `call`, `nest` or `unnest` expression from its
  /// evaluated operands.
  using Builder = std::function<Term(const Code&, std::span<Term>)>;
  using Continuation = FunctionRef<Outcome>;

  explicit Evaluator(EvalContext context, Builder builder = {})
      : context_(std::move(context)), builder_(std::move(builder)) {
    restart();
  }

  const EvalContext& context() const { return context_; }
  /// Starts an independent evaluation, with a fresh budget of work.
  void restart();

  /// Throws a `Fault` where the expression itself is at fault.
  Term evaluate(const Code& code, Frame frame) {
    if (code.form == Code::Form::variable) return frame[code.slot];
    return code.form == Code::Form::constant ? code.value : compute(code, frame);
  }
  Outcome condition(const Code& code, Frame frame);

  /// Calls `accept` for each way that the steps succeed, with the frame filled, until it says yes.
  Outcome search(std::span<const Step> steps, Frame frame, Continuation accept);

  /// Inside `accept`: the nodes that the patterns have matched.
  std::span<const NodeId> matched() const { return matched_; }
  /// After an exception has left a search, returns to the state with so many matched nodes.
  void unwind(std::size_t depth) { matched_.resize(depth); }

 private:
  Term compute(const Code& code, Frame frame);
  Term apply(const Code& code, Frame frame);
  Term make_node(const Code& code, Frame frame);
  Term collect(const Code& code, Frame frame);
  Term accumulate(const Code& code, Frame frame);
  List evaluate_all(const Code& code, Frame frame);
  Term call_builtin(const Code& code, Frame frame);
  Term call_native(const Code& code, Frame arguments);
  void spend(std::size_t work, Where where);
  /// Accounts for going through all of a term, and throws if it is too large to handle.
  void weigh(const Term& term, Where where) const;
  Term weighed(Term term, Where where) const;

  // Each of these tries its step, and then the steps that follow it.
  Outcome try_call(std::span<const Step> steps, Frame frame, Continuation accept);
  Outcome try_each(std::span<const Step> steps, Frame frame, Continuation accept);
  Outcome try_nodes(std::span<const Step> steps, Frame frame, Continuation accept);
  Outcome try_choice(std::span<const Step> steps, Frame frame, Continuation accept);
  bool equals(const Step& step, Frame frame);

  EvalContext context_;
  Builder builder_;
  std::vector<NodeId> matched_;
  std::size_t budget_ = 0;
};

}  // namespace regraft::impl
