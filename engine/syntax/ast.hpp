// The syntax trees of rule files and dialect files. They point into the file's text.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/term.hpp"
#include "syntax/declaration.hpp"

namespace regraft::impl::ast {

/// An expression or a pattern. They share one syntax, and the checker tells them apart.
struct Expr {
  enum class Form : std::uint8_t {
    literal,      // `value`
    name,         // `where` is the name
    call,         // `where` is a function, an operator or a sign such as `+`
    list,         // [children…]
    index,        // children[0][children[1], …], where `value` is the device of a type
    field,        // children[0].name, where `where` is the name with its dot
    slice,        // children[0][children[1] : children[2]], with none for an omitted bound
    conditional,  // children[0] if children[1] else children[2]
    // [children[0] for children[1] in children[2] if children[3] while children[4]], where the
    // last may be absent, and `value` is "before" or "after" if that stands for `in`
    comprehension,
    test,      // children[0] is children[1]
    typed,     // children[0] : children[1]
    either,    // children[0] | children[1]
    optional,  // `where`?(children…)
    named,     // `where` @ children[0]
    rest,      // `..`, or `..children[0]`
  };

  Form form = Form::literal;
  Where where = {};
  std::vector<Expr> children = {};
  Term value = {};
  /// The name under which it is passed as an argument.
  Where label = {};
  /// All of its text.
  Where text = {};
  int height = 0;
};

struct Clause {
  enum class Form : std::uint8_t { where, let, each, order, offer };
  Form form = Form::where;
  /// Or the bytes of an offer, whose `value` is the seconds.
  Expr pattern;
  Expr value;
};

enum class Verb : std::uint8_t {
  let,
  insert,
  clone,
  move,
  replace,
  redirect,
  retype,
  erase,
  tag,
  error,
  each,
  branch
};

struct Action {
  Verb verb = Verb::replace;
  Where where;
  /// The variable or the tag that it sets.
  Where name;
  /// What it acts on. A `replace` without a subject replaces the match.
  std::optional<Expr> subject;
  /// The new value, type or position.
  std::optional<Expr> object;
  bool after = false;
  /// For `each`, whose subject is a pattern and whose object is a list, and for `branch`, whose
  /// subject is a condition.
  std::vector<Action> body, otherwise;
};

struct Rule {
  Where name;
  bool once = false;
  bool required = false;
  /// Its one action's object is not a replacement, but a condition that every match must meet.
  bool ensures = false;
  std::vector<Where> changes;
  /// The error that it allows itself, if it is approximate.
  std::optional<double> tolerance;
  Expr pattern;
  std::vector<Clause> clauses;
  std::vector<Action> actions;
};

/// How the results of an operator follow from its arguments.
struct TypeRule {
  std::optional<Expr> condition, type, strides, region, elements, axes, meaning, cost, scratch;
};

struct OperatorDeclaration {
  OperatorSyntax signature;
  TypeRule rule;
};

struct Description {
  std::vector<Where> operators;
  Traits traits;
  TypeRule rule;
};

struct Function {
  Where name;
  std::vector<Where> parameters;
  /// Of the last parameters.
  std::vector<Expr> defaults;
  /// It has no brackets, and so stands for one term.
  bool constant = false;
  std::vector<Clause> bindings;
  Expr body;
};

struct TagDeclaration {
  Where name;
  /// One type, or quoted words.
  std::vector<Where> alternatives;
};

/// Names for the first positions of lists.
struct Fields {
  std::vector<Where> names;
};

struct Pattern {
  Where name;
  std::vector<Where> parameters;
  Expr body;
  std::vector<Clause> clauses;
};

struct Option {
  Where name;
  Where type;
  /// The quoted words that it takes besides.
  std::vector<Where> words;
  Expr fallback;
  std::optional<Expr> condition;
};

struct Use {
  /// A standard set's name, a library's as in `lib.casts`, or a path in quotes.
  Where target;
};

struct StageChange {
  Where stage;
  Where phase;
};

struct Phases {
  std::vector<Where> names;
};

struct Ordering {
  bool after = false;
  /// It only orders rules that are in one phase.
  bool within_phase = false;
  std::vector<Where> sets;
};

/// What one file offers, needs or cannot stand beside.
struct Relation {
  Where keyword;
  std::vector<Where> names;
};

/// Ends the group of rules that run to a fixpoint together.
struct Then {
  Where where;
};

using Statement =
    std::variant<Rule, OperatorDeclaration, WordsSyntax, Description, Function, Option, Use,
                 StageChange, Phases, Ordering, Pattern, Relation, Then, TagDeclaration, Fields>;
using File = std::vector<Statement>;

/// These throw a `Fault`. A dialect file is a rule file without rules, stages and orderings.
/// `starts` is given the place of each statement's keyword.
File parse_rules(Where text, std::vector<const char*>* starts = nullptr);
File parse_dialect(Where text);

}  // namespace regraft::impl::ast
