// Turns the syntax of expressions and patterns into code. One checker serves one frame: a rule, a
// function or a type rule. It throws a `Fault` at the first mistake.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "rewrite/scope.hpp"

namespace regraft {

class Checker {
 public:
  explicit Checker(const Environment& environment) : environment_(environment) {}

  /// Takes slots of the frame, and gives the first.
  Slot reserve(std::size_t count = 1);
  void bind(std::string_view name, Slot slot);
  /// Binds a name that a file gave, which must be new.
  Slot define(Where name);

  /// Code that may create nodes.
  Code action(const ast::Expr& expr);
  /// Code that only looks at the graph.
  Code query(const ast::Expr& expr);
  /// Appends the steps that match `slot` against the pattern, and binds its new variables.
  void pattern(const ast::Expr& expr, Slot slot, std::vector<Step>& steps);
  /// Appends a `let` or an `each` step, and the pattern that its value must match.
  void binding(Step::Form form, const ast::Expr& pattern, const ast::Expr& value,
               std::vector<Step>& steps);

  std::size_t frame_size() const { return frame_size_; }
  bool builds() const { return builds_; }
  std::size_t call_depth() const { return call_depth_; }

 private:
  /// The argument of an operator that a pattern stands in, if it stands in one.
  struct Place {
    const Parameter* parameter = nullptr;
    std::optional<Step::Dimension> dimension = {};
    bool in_list = false;
  };

  Code check(const ast::Expr& expr);
  Code check_name(Where name) const;
  Code check_literal(const ast::Expr& expr) const;
  Code check_call(const ast::Expr& expr);
  Code check_build(const ast::Expr& expr);
  Code check_search(const ast::Expr& expr);
  Code with_operands(Code code, const ast::Expr& expr);
  void note_build(Where where);
  void check_constant(const Code& code, const Parameter& parameter) const;

  void match(const ast::Expr& expr, Slot slot, const Place& place, std::vector<Step>& steps);
  void match_call(const ast::Expr& expr, Slot slot, std::optional<std::size_t> result, bool operand,
                  std::vector<Step>& steps);
  void match_list(const ast::Expr& expr, Slot slot, Place place, std::vector<Step>& steps);
  void match_code(Code code, Slot slot, const Place& place, std::vector<Step>& steps) const;

  std::optional<Code> find_name(Where name) const;

  const Environment& environment_;
  std::vector<std::pair<std::string_view, Slot>> variables_;
  std::size_t frame_size_ = 0;
  std::size_t call_depth_ = 0;
  bool may_build_ = false;
  bool builds_ = false;
};

/// For each parameter of `op`, the argument of `call` that is given for it, or null.
std::vector<const ast::Expr*> arguments_of(const Operator& op, const ast::Expr& call, bool partial);

}  // namespace regraft
