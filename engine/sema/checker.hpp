// Turns the syntax of expressions and patterns into code. One checker serves one frame: a rule, a
// function or a type rule. It throws a `Fault` at the first mistake.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "sema/scope.hpp"

namespace regraft::impl {

class Checker {
 public:
  explicit Checker(const Environment& environment)
      : environment_(environment), scope_(&environment.scope) {}

  /// Takes slots of the frame, and gives the first.
  Slot reserve(std::size_t count = 1, Sort holds = sort::kAny);
  /// Binds a name that need not be used.
  void bind(std::string_view name, Slot slot);
  /// The same for a name that a file gave, which must be new.
  Slot define(Where name, Sort holds = sort::kAny);
  /// Variables that are bound after `mark` end at `leave`, which warns of the unused ones.
  std::size_t mark() const { return variables_.size(); }
  void leave(std::size_t mark);

  /// Code that may create nodes.
  Code action(const ast::Expr& expr, Sort wanted = sort::kAny);
  /// Code that only looks at the graph.
  Code query(const ast::Expr& expr, Sort wanted = sort::kAny);
  /// A constant, if the code is arithmetic on constants.
  Code folded(Code code) const;
  /// Appends the steps that match `slot` against the pattern, and binds its new variables.
  void match(const ast::Expr& expr, Slot slot, std::vector<Step>& steps);
  /// Appends a `let` step or one that tries several items, and the pattern that its value must
  /// match.
  void binding(Step::Form form, const ast::Expr& pattern, const ast::Expr& value,
               std::vector<Step>& steps);
  void clauses(std::span<const ast::Clause> all, std::vector<Step>& steps);
  /// A function's result after its `let` clauses, all of which may create nodes.
  Code body(const ast::Function& syntax);
  /// The price class of an `offer`.
  Code price(const ast::Clause& offer);
  /// Checks that the tag can hold this.
  void note_tag_set(Where tag, const Code& value) const;
  /// Matches the pattern's body, and gives the slots of its parameters.
  std::vector<Slot> expand(const NamedPattern& pattern, Slot slot, std::vector<Step>& steps);

  std::size_t frame_size() const { return slots_.size(); }
  bool builds() const { return builds_; }
  bool inspects() const { return inspects_; }
  std::size_t call_depth() const { return call_depth_; }
  Asks asks() const { return asks_; }
  /// The slots that are taken for the names of tags.
  const std::vector<Slot>& tag_names() const { return tag_names_; }

 private:
  struct Variable {
    Where name;
    Slot slot;
    bool used;
  };
  /// What is known of a slot's content.
  struct SlotInfo {
    Sort sort = sort::kAny;
    /// The operator's parameter that it was loaded from, whole or as an item of a list.
    const Parameter* parameter = nullptr;
    std::optional<Step::Dimension> dimension = {};
    bool in_list = false;
    /// A pattern has said which operator defines it.
    bool is_call = false;
  };

  Code check(const ast::Expr& expr);
  Code check_form(const ast::Expr& expr);
  Code check_name(Where name);
  Code check_literal(const ast::Expr& expr) const;
  Code check_call(const ast::Expr& expr);
  Code check_builtin(const Builtin& builtin, const ast::Expr& expr);
  Code check_field(const ast::Expr& expr);
  Code check_index(const ast::Expr& expr);
  Code check_fold(const ast::Expr& expr);
  Code check_build(const ast::Expr& expr);
  Code check_named_build(const ast::Expr& expr);
  Code check_nest(const ast::Expr& expr);
  Code check_unnest(const ast::Expr& expr);
  Code check_search(const ast::Expr& expr);
  Code with_operands(Code code, const ast::Expr& expr);
  /// For each parameter of `op`, the argument of `call` that is given for it, or null.
  std::vector<const ast::Expr*> arguments_of(const Operator& op, const ast::Expr& call,
                                             bool partial) const;
  void note_build(Where where);
  void note_tag_name(const Code& name);
  void check_tag_comparison(const Code& read, const Code& other) const;
  void bind_pattern(Step::Form form, const ast::Expr& pattern, Code value,
                    std::vector<Step>& steps);
  void check_argument(const Code& code, const Parameter& parameter) const;

  void match_call(const ast::Expr& expr, Slot slot, std::optional<std::size_t> result,
                  std::vector<Step>& steps);
  void match_list(const ast::Expr& expr, Slot slot, std::vector<Step>& steps);
  void match_either(const ast::Expr& first, const ast::Expr& second, Slot slot,
                    std::vector<Step>& steps);
  void match_named(const NamedPattern& pattern, const ast::Expr& call, Slot slot,
                   std::vector<Step>& steps);
  void match_near(const ast::Expr& expr, Slot slot, std::vector<Step>& steps);
  void match_code(Code code, Slot slot, std::vector<Step>& steps) const;

  /// Counts as a use.
  std::optional<Code> find_name(Where name);

  const Environment& environment_;
  const Scope* scope_;
  std::vector<Variable> variables_;
  std::vector<SlotInfo> slots_;
  std::size_t patterns_seen_ = 0;
  std::size_t call_depth_ = 0;
  Asks asks_;
  std::vector<Slot> tag_names_;
  bool may_build_ = false;
  bool builds_ = false;
  bool inspects_ = false;
};

/// Throws unless the call has so many arguments.
void require_arity(const ast::Expr& call, std::size_t arity);

}  // namespace regraft::impl
