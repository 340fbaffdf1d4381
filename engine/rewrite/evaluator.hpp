// Runs checked expressions and matches on one graph.
#pragma once

#include <functional>
#include <span>

#include "rewrite/builtins.hpp"
#include "rewrite/program.hpp"

namespace regraft {

using Frame = std::span<Term>;

class Evaluator {
 public:
  /// Makes the node for a `build` expression from its evaluated operands.
  using Builder = std::function<Term(const Code&, List)>;

  explicit Evaluator(Scene scene, Builder builder = {})
      : scene_(std::move(scene)), builder_(std::move(builder)) {}

  /// Throws a `Fault` where the expression itself is at fault.
  Term evaluate(const Code& code, Frame frame) const;

  /// True, false or unknown.
  Term condition(const Code& code, Frame frame) const;

  /// Calls `accept` for each way that the steps succeed, with the frame filled, until it returns
  /// true. Gives true if it did; else unknown if some condition was undecidable; else false.
  Term search(std::span<const Step> steps, Frame frame, const std::function<bool()>& accept) const;

 private:
  Term apply(const Code& code, Frame frame) const;
  List evaluate_all(const Code& code, Frame frame) const;
  Term call_builtin(const Code& code, Frame frame) const;

  // Each of these tries its step, and then the steps that follow it.
  Term try_call(std::span<const Step> steps, Frame frame,
                const std::function<bool()>& accept) const;
  Term try_each(std::span<const Step> steps, Frame frame,
                const std::function<bool()>& accept) const;
  bool equals(const Step& step, Frame frame) const;

  Scene scene_;
  Builder builder_;
};

}  // namespace regraft
