// The half of the checker that flattens patterns into steps.
#include <algorithm>
#include <utility>

#include "eval/evaluator.hpp"
#include "ir/text.hpp"
#include "sema/builtin_table.hpp"
#include "sema/checker.hpp"

namespace regraft::impl {
namespace {

using Form = ast::Expr::Form;

/// Matching may recurse once for each part of a pattern.
constexpr std::size_t kMostParts = 1000;

bool is_operator_call(const ast::Expr& expr) {
  return expr.form == Form::call &&
         (expr.where.find('.') != Where::npos || expr.where == "param" || expr.where == "input" ||
          expr.where == "constant" || expr.where == "return" || expr.where == "backward" ||
          (expr.where == "grad" && expr.children.size() == 2));
}

bool ends_open(const ast::Expr& expr) {
  for (const ast::Expr& child : expr.children) {
    if (child.form == Form::rest && &child != &expr.children.back()) {
      throw Fault(child.where, "'..' must come last");
    }
  }
  return !expr.children.empty() && expr.children.back().form == Form::rest;
}

bool mentions(const ast::Expr& pattern, Where name) {
  return (pattern.form == Form::name && pattern.where == name) ||
         std::ranges::any_of(pattern.children,
                             [name](const ast::Expr& part) { return mentions(part, name); });
}

/// A pattern that has `x` for an operand matches the users of views that equal `x` too, so it is
/// tried on those when it goes over `users(x)`.
void see_through_views(const ast::Expr& pattern, Code& items) {
  if (items.builtin != find_builtin("users", 1) || pattern.form == Form::name) return;
  Code& value = items.operands[0];
  if (value.form != Code::Form::variable || !mentions(pattern, value.where)) return;
  value = {.form = Code::Form::builtin,
           .where = value.where,
           .builtin = find_builtin("equal_views", 1),
           .operands = {value}};
}

}  // namespace

void Checker::binding(Step::Form form, const ast::Expr& pattern, const ast::Expr& value,
                      std::vector<Step>& steps) {
  Code code = query(value, form == Step::Form::let    ? sort::kAny
                           : form == Step::Form::each ? sort::kList
                                                      : sort::kNode);
  if (form == Step::Form::each) see_through_views(pattern, code);
  bind_pattern(form, pattern, std::move(code), steps);
}

Code Checker::body(const ast::Function& syntax) {
  if (syntax.bindings.empty()) return action(syntax.body);
  Code code{.form = Code::Form::let, .where = syntax.name};
  const std::size_t outer = mark();
  for (const ast::Clause& clause : syntax.bindings)
    bind_pattern(Step::Form::let, clause.pattern, action(clause.value), code.steps);
  code.sort = code.operands.emplace_back(action(syntax.body)).sort;
  leave(outer);
  return code;
}

void Checker::bind_pattern(Step::Form form, const ast::Expr& pattern, Code value,
                           std::vector<Step>& steps) {
  const bool each = form != Step::Form::let;
  const Slot slot = reserve(1, each ? sort::kAny : value.sort);
  steps.push_back({.form = form, .slot = slot, .code = std::move(value)});
  // `for u in …` always brings a new variable, even where the name means something outside.
  if (each && pattern.form == Form::name && pattern.where != "_") {
    variables_.push_back({pattern.where, slot, false});
  } else {
    match(pattern, slot, steps);
  }
}

void Checker::clauses(std::span<const ast::Clause> all, std::vector<Step>& steps) {
  for (const ast::Clause& clause : all) {
    if (clause.form == ast::Clause::Form::where) {
      steps.push_back({.form = Step::Form::where, .code = query(clause.value, sort::kTruth)});
    } else if (clause.form == ast::Clause::Form::order || clause.form == ast::Clause::Form::offer) {
      throw Fault(clause.value.text,
                  concat(clause.form == ast::Clause::Form::order ? "'order by'" : "'offer'",
                         " belongs in a rule that says 'once', and only once"));
    } else {
      const auto form = clause.form == ast::Clause::Form::let ? Step::Form::let : Step::Form::each;
      binding(form, clause.pattern, clause.value, steps);
    }
  }
}

void Checker::match(const ast::Expr& expr, Slot slot, std::vector<Step>& steps) {
  if (++patterns_seen_ > kMostParts) {
    throw Fault(expr.where, concat("the patterns of a rule have at most ", kMostParts, " parts"));
  }
  const auto named =
      expr.form == Form::call ? scope_->patterns.find(expr.where) : scope_->patterns.end();
  if (expr.form == Form::name || expr.form == Form::named) {
    if (auto known = find_name(expr.where)) {
      match_code(*std::move(known), slot, steps);
    } else if (expr.where != "_") {
      variables_.push_back({expr.where, slot, false});
    }
    if (expr.form == Form::named) match(expr.children[0], slot, steps);
  } else if (named != scope_->patterns.end()) {
    match_named(*named->second, expr, slot, steps);
  } else if (is_operator_call(expr)) {
    match_call(expr, slot, std::nullopt, steps);
  } else if (expr.form == Form::call && expr.where == "near" &&
             !scope_->functions.contains(expr.where)) {
    match_near(expr, slot, steps);
  } else if (expr.form == Form::index && is_operator_call(expr.children[0])) {
    const auto* result = expr.children.back().value.get<std::int64_t>();
    if (result == nullptr || expr.children.size() != 2)
      throw Fault(expr.children.back().where, "a result is chosen by a number from 0");
    match_call(expr.children[0], slot, static_cast<std::size_t>(*result), steps);
  } else if (expr.form == Form::either) {
    match_either(expr.children[0], expr.children[1], slot, steps);
  } else if (expr.form == Form::optional) {
    if (expr.children.empty())
      throw Fault(expr.where, "an optional operator needs an argument to stand for it");
    ast::Expr present = expr;
    present.form = Form::call;
    match_either(present, expr.children[0], slot, steps);
  } else if (expr.form == Form::list) {
    match_list(expr, slot, steps);
  } else if (expr.form == Form::typed) {
    throw Fault(expr.where, "a pattern has no type annotations",
                "use a condition: where type(v) == …");
  } else {
    match_code(query(expr), slot, steps);
  }
}

void Checker::match_call(const ast::Expr& expr, Slot slot, std::optional<std::size_t> result,
                         std::vector<Step>& steps) {
  const Operator& op = environment_.find_operator(expr.where);
  if (result && !op.variadic() && *result >= op.results.size()) {
    throw Fault(expr.where, concat(op.name, " has only ", counted(op.results.size(), "result")));
  }
  if (slots_[slot].parameter != nullptr && !result && (op.variadic() || op.results.size() != 1)) {
    throw Fault(expr.where, concat(op.name, " does not have exactly one result"),
                concat("say which one is meant, as in ", op.name, "(…)[0]"));
  }
  const bool open = ends_open(expr);
  if (open && !expr.children.back().children.empty()) {
    throw Fault(expr.children.back().where, "the remaining arguments cannot be named");
  }
  inspects_ = true;
  slots_[slot].is_call = true;
  const auto given = arguments_of(op, expr, open);
  const Slot first = reserve(given.size());
  Step call{.form = Step::Form::call,
            .slot = slot,
            .code = {.where = expr.where, .text = expr.text},
            .op = &op,
            .result = result,
            .first = first};
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Kind& kind = op.parameters[i].kind;
    slots_[first + i] = {sort_of(kind), &op.parameters[i]};
    if (is_dimension(kind)) slots_[first + i].dimension = {slot, i};
    const bool ignored =
        given[i] != nullptr ? given[i]->form == Form::name && given[i]->where == "_" : open;
    if (!ignored || op.traits.commutative) call.loads.push_back({i, is_dimension(kind)});
  }
  steps.push_back(std::move(call));
  for (Slot i = 0; i < given.size(); ++i) {
    if (given[i] != nullptr) {
      match(*given[i], first + i, steps);
    } else if (!open) {
      match_code({.where = expr.where, .value = op.parameters[i].fallback.value_or(Term())},
                 first + i, steps);
    }
  }
}

void Checker::match_list(const ast::Expr& expr, Slot slot, std::vector<Step>& steps) {
  if ((slots_[slot].sort & sort::kList) == 0) {
    throw Fault(expr.where,
                concat("expected ", describe(slots_[slot].sort), ", but this is a list"));
  }
  const bool open = ends_open(expr);
  const Slot first = reserve(expr.children.size());
  steps.push_back({.form = Step::Form::unpack,
                   .slot = slot,
                   .code = {.where = expr.where, .text = expr.text},
                   .first = first,
                   .count = expr.children.size() - (open ? 1 : 0),
                   .open = open,
                   .binds_rest = open && !expr.children.back().children.empty()});
  for (Slot i = 0; i < expr.children.size(); ++i) {
    const ast::Expr& item = expr.children[i];
    slots_[first + i] = {sort::kAny, slots_[slot].parameter, slots_[slot].dimension, true};
    if (item.form != Form::rest) match(item, first + i, steps);
    if (item.form == Form::rest && !item.children.empty())
      match(item.children[0], first + i, steps);
  }
}

// Each branch ends by copying its variables to slots that the branches share.
void Checker::match_either(const ast::Expr& first, const ast::Expr& second, Slot slot,
                           std::vector<Step>& steps) {
  Step choice{.form = Step::Form::choice, .slot = slot, .code = {.where = first.where}};
  const auto branch = [&](const ast::Expr& expr) {
    const auto outer = static_cast<std::ptrdiff_t>(mark());
    match(expr, slot, choice.branches.emplace_back());
    std::vector<Variable> bound(variables_.begin() + outer, variables_.end());
    variables_.erase(variables_.begin() + outer, variables_.end());
    std::ranges::sort(bound, {}, &Variable::name);
    return bound;
  };
  const std::vector<Variable> left = branch(first);
  const std::vector<Variable> right = branch(second);
  const auto [a, b] = std::ranges::mismatch(left, right, {}, &Variable::name, &Variable::name);
  if (a != left.end() || b != right.end()) {
    const Where name =
        b == right.end() || (a != left.end() && a->name < b->name) ? a->name : b->name;
    throw Fault(name, concat("'", name, "' is not bound in every alternative"));
  }
  for (std::size_t i = 0; i < left.size(); ++i) {
    const Slot shared = reserve(1, slots_[left[i].slot].sort | slots_[right[i].slot].sort);
    const auto copy = [shared](const Variable& from) {
      return Step{.form = Step::Form::let,
                  .slot = shared,
                  .code = {.form = Code::Form::variable, .slot = from.slot}};
    };
    choice.branches[0].push_back(copy(left[i]));
    choice.branches[1].push_back(copy(right[i]));
    variables_.push_back({left[i].name, shared, left[i].used || right[i].used});
  }
  steps.push_back(std::move(choice));
}

void Checker::match_named(const NamedPattern& pattern, const ast::Expr& call, Slot slot,
                          std::vector<Step>& steps) {
  require_arity(call, pattern.syntax.parameters.size());
  const std::vector<Slot> parameters = expand(pattern, slot, steps);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!call.children[i].label.empty())
      throw Fault(call.children[i].label, "only operators take arguments by name");
    match(call.children[i], parameters[i], steps);
  }
}

std::vector<Slot> Checker::expand(const NamedPattern& pattern, Slot slot,
                                  std::vector<Step>& steps) {
  std::vector<Variable> outer = std::exchange(variables_, {});
  const Scope* outer_scope = std::exchange(scope_, &pattern.scope);
  match(pattern.syntax.body, slot, steps);
  clauses(pattern.syntax.clauses, steps);
  std::vector<Slot> parameters;
  for (const Where name : pattern.syntax.parameters) {
    const auto bound = find_name(name);
    if (!bound || bound->form != Code::Form::variable)
      throw Fault(name, concat("the pattern does not bind '", name, "'"));
    parameters.push_back(bound->slot);
  }
  leave(0);
  variables_ = std::move(outer);
  scope_ = outer_scope;
  return parameters;
}

void Checker::match_near(const ast::Expr& expr, Slot slot, std::vector<Step>& steps) {
  if (expr.children.empty() || expr.children.size() > 2)
    throw Fault(expr.where, "'near' takes a number, and perhaps a tolerance");
  for (const ast::Expr& child : expr.children) {
    if (!child.label.empty()) throw Fault(child.label, "only operators take arguments by name");
  }
  // As a constant, it tells `verify` which number to build a graph with.
  match_code(folded(query(expr.children[0], sort::kNumber)), slot, steps);
  steps.back().tolerance = kDefaultTolerance;
  if (expr.children.size() == 1) return;
  const Term given = folded(query(expr.children[1])).value;
  const bool is_fraction = given.is<double>() && given.as<double>() > 0 && given.as<double>() < 1;
  if (!is_fraction) throw Fault(expr.children[1].text, "a tolerance is a constant between 0 and 1");
  steps.back().tolerance = given.as<double>();
}

void Checker::match_code(Code code, Slot slot, std::vector<Step>& steps) const {
  const SlotInfo& info = slots_[slot];
  if (info.parameter != nullptr && code.form == Code::Form::constant) {
    code.value = normalized(info.parameter->kind, code.value);
    if (!info.in_list) check_argument(code, *info.parameter);
  }
  steps.push_back({.form = Step::Form::equals,
                   .slot = slot,
                   .code = std::move(code),
                   .dimension = info.dimension});
}

}  // namespace regraft::impl
