// The half of the checker that flattens patterns into steps.
#include <algorithm>

#include "ir/text.hpp"
#include "rewrite/checker.hpp"

namespace regraft {
namespace {

using Form = ast::Expr::Form;

/// Matching recurses once for each step that can be retried.
constexpr std::size_t kMostSteps = 1000;

bool is_operator_call(const ast::Expr& expr) {
  return expr.form == Form::call && (expr.where.find('.') != Where::npos || expr.where == "param" ||
                                     expr.where == "input" || expr.where == "constant");
}

bool ends_open(const ast::Expr& expr) {
  for (const ast::Expr& child : expr.children) {
    if (child.form == Form::rest && &child != &expr.children.back()) {
      throw Fault(child.where, "'..' must come last");
    }
  }
  return !expr.children.empty() && expr.children.back().form == Form::rest;
}

}  // namespace

void Checker::pattern(const ast::Expr& expr, Slot slot, std::vector<Step>& steps) {
  match(expr, slot, {}, steps);
}

void Checker::binding(Step::Form form, const ast::Expr& pattern, const ast::Expr& value,
                      std::vector<Step>& steps) {
  Code code = query(value);
  const Slot slot = reserve();
  steps.push_back({.form = form, .slot = slot, .code = std::move(code)});
  // `for u in …` always brings a new variable, even where the name means something outside.
  if (form == Step::Form::each && pattern.form == Form::name && pattern.where != "_") {
    bind(pattern.where, slot);
  } else {
    match(pattern, slot, {}, steps);
  }
}

void Checker::match(const ast::Expr& expr, Slot slot, const Place& place,
                    std::vector<Step>& steps) {
  if (steps.size() > kMostSteps) {
    throw Fault(expr.where, concat("a match takes at most ", kMostSteps, " steps"));
  }
  const bool operand = place.parameter != nullptr;
  if (expr.form == Form::name || expr.form == Form::named) {
    if (auto known = find_name(expr.where)) {
      match_code(*std::move(known), slot, place, steps);
    } else if (expr.where != "_") {
      bind(expr.where, slot);
    }
    if (expr.form == Form::named) match(expr.children[0], slot, place, steps);
  } else if (is_operator_call(expr)) {
    match_call(expr, slot, std::nullopt, operand, steps);
  } else if (expr.form == Form::index && is_operator_call(expr.children[0])) {
    const auto* result = expr.children[1].value.get<std::int64_t>();
    if (result == nullptr)
      throw Fault(expr.children[1].where, "a result is chosen by a number from 0");
    match_call(expr.children[0], slot, static_cast<std::size_t>(*result), operand, steps);
  } else if (expr.form == Form::list) {
    match_list(expr, slot, place, steps);
  } else if (expr.form == Form::typed) {
    throw Fault(expr.where, "a pattern has no type annotations",
                "use a condition: where type(v) == …");
  } else {
    match_code(query(expr), slot, place, steps);
  }
}

void Checker::match_call(const ast::Expr& expr, Slot slot, std::optional<std::size_t> result,
                         bool operand, std::vector<Step>& steps) {
  const Operator& op = environment_.find_operator(expr.where);
  if (result && !op.variadic() && *result >= op.results.size()) {
    throw Fault(expr.where, concat(op.name, " has only ", counted(op.results.size(), "result")));
  }
  if (operand && !result && (op.variadic() || op.results.size() != 1)) {
    throw Fault(expr.where, concat(op.name, " does not have exactly one result"),
                concat("say which one is meant, as in ", op.name, "(…)[0]"));
  }
  const bool open = ends_open(expr);
  if (open && !expr.children.back().children.empty()) {
    throw Fault(expr.children.back().where, "the remaining arguments cannot be named");
  }
  const auto given = arguments_of(op, expr, open);
  const Slot first = reserve(given.size());
  steps.push_back(
      {.form = Step::Form::call, .slot = slot, .op = &op, .result = result, .first = first});
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    Place place{&parameter};
    if (is_dimension(parameter.kind)) place.dimension = {slot, i};
    const auto argument = static_cast<Slot>(first + i);
    if (given[i] != nullptr) {
      match(*given[i], argument, place, steps);
    } else if (!open) {
      match_code({.where = expr.where, .value = parameter.fallback.value_or(Term())}, argument,
                 place, steps);
    }
  }
}

void Checker::match_list(const ast::Expr& expr, Slot slot, Place place, std::vector<Step>& steps) {
  const bool open = ends_open(expr);
  const std::size_t count = expr.children.size() - (open ? 1 : 0);
  const Slot first = reserve(expr.children.size());
  steps.push_back(
      {.form = Step::Form::unpack, .slot = slot, .first = first, .count = count, .open = open});
  place.in_list = true;
  for (std::size_t i = 0; i < expr.children.size(); ++i) {
    const ast::Expr& item = expr.children[i];
    if (item.form == Form::rest && item.children.empty()) continue;
    match(item.form == Form::rest ? item.children[0] : item, static_cast<Slot>(first + i), place,
          steps);
  }
}

void Checker::match_code(Code code, Slot slot, const Place& place, std::vector<Step>& steps) const {
  if (place.parameter != nullptr && code.form == Code::Form::constant) {
    code.value = normalized(place.parameter->kind, code.value);
    if (!place.in_list) check_constant(code, *place.parameter);
  }
  steps.push_back({.form = Step::Form::equals,
                   .slot = slot,
                   .code = std::move(code),
                   .dimension = place.dimension});
}

}  // namespace regraft
