// The half of the checker that deals with expressions.
#include <algorithm>
#include <ranges>

#include "ir/kinds.hpp"
#include "ir/text.hpp"
#include "rewrite/builtins.hpp"
#include "rewrite/checker.hpp"

namespace regraft {
namespace {

using Form = ast::Expr::Form;

constexpr std::size_t kLargestFrame = 10'000;

void require_arity(const ast::Expr& call, std::size_t arity) {
  if (call.children.size() == arity) return;
  throw Fault(call.where, concat("'", call.where, "' takes ", counted(arity, "argument"), ", not ",
                                 call.children.size()));
}

/// A negative number is a minus sign before a number, and patterns need it as one constant.
std::optional<Term> negative_literal(const ast::Expr& expr) {
  if (expr.where != "-" || expr.children.size() != 1) return std::nullopt;
  const Term& number = expr.children[0].value;
  if (const auto* whole = number.get<std::int64_t>()) return -*whole;
  if (const auto* real = number.get<double>()) return -*real;
  return std::nullopt;
}

}  // namespace

std::vector<const ast::Expr*> arguments_of(const Operator& op, const ast::Expr& call,
                                           bool partial) {
  std::vector<const ast::Expr*> written;
  std::vector<std::string_view> labels;
  for (const ast::Expr& argument : call.children) {
    if (partial && &argument == &call.children.back()) break;  // the `..`
    written.push_back(&argument);
    labels.push_back(argument.label);
  }
  try {
    std::vector<const ast::Expr*> given;
    for (const auto index : bind_arguments(op, labels, partial)) {
      given.push_back(index ? written[*index] : nullptr);
    }
    return given;
  } catch (const CallError& error) {
    const ast::Expr& culprit = error.argument ? *written[*error.argument] : call;
    throw Fault(error.argument && !culprit.label.empty() ? culprit.label : culprit.where,
                error.what(), error.hint);
  }
}

Slot Checker::reserve(std::size_t count) {
  return static_cast<Slot>(std::exchange(frame_size_, frame_size_ + count));
}

void Checker::bind(std::string_view name, Slot slot) { variables_.emplace_back(name, slot); }

Slot Checker::define(Where name) {
  if (const auto earlier = find_name(name); earlier && earlier->form == Code::Form::variable) {
    throw Fault(name, concat("'", name, "' is already bound"));
  }
  bind(name, reserve());
  return variables_.back().second;
}

Code Checker::action(const ast::Expr& expr) {
  may_build_ = true;
  return check(expr);
}

Code Checker::query(const ast::Expr& expr) {
  const bool before = std::exchange(may_build_, false);
  Code code = check(expr);
  may_build_ = before;
  return code;
}

Code Checker::check(const ast::Expr& expr) {
  if (frame_size_ > kLargestFrame) {
    throw Fault(expr.where,
                concat("a rule holds at most ", kLargestFrame, " variables and arguments"));
  }
  const auto builtin = [&](std::string_view name) {
    const Builtin* found = find_builtin(name, expr.children.size());
    return with_operands({.form = Code::Form::builtin, .builtin = found}, expr);
  };
  switch (expr.form) {
    case Form::literal: return check_literal(expr);
    case Form::name: return check_name(expr.where);
    case Form::call: return check_call(expr);
    case Form::list: return with_operands({.form = Code::Form::list}, expr);
    case Form::index: return builtin("[]");
    case Form::slice: return builtin("[:]");
    case Form::conditional:
      if (expr.children.size() != 3) throw Fault(expr.where, "this 'if' has no 'else'");
      return with_operands({.form = Code::Form::conditional}, expr);
    case Form::comprehension:
    case Form::test: return check_search(expr);
    case Form::typed: {
      Code code = check_build(expr.children[0]);
      code.operands.push_back(query(expr.children[1]));
      return code;
    }
    default:
      throw Fault(expr.where,
                  concat("'", expr.form == Form::named ? "@" : "..", "' belongs in a pattern"));
  }
}

std::optional<Code> Checker::find_name(Where name) const {
  for (const auto& [variable, slot] : variables_ | std::views::reverse) {
    if (variable == name) return Code{.form = Code::Form::variable, .where = name, .slot = slot};
  }
  const auto& options = environment_.scope.options;
  if (const auto option = options.find(name); option != options.end()) {
    return Code{.where = name, .value = option->second};
  }
  if (environment_.dialects.find_word(name) != nullptr) {
    return Code{.where = name, .value = Word{std::string(name)}};
  }
  return std::nullopt;
}

Code Checker::check_name(Where name) const {
  if (auto code = find_name(name)) return *std::move(code);
  if (name == "_") throw Fault(name, "'_' belongs in a pattern");
  std::vector<std::string> known = environment_.dialects.word_names();
  for (const auto& variable : variables_) known.emplace_back(variable.first);
  for (const auto& option : environment_.scope.options) known.push_back(option.first);
  std::string hint = suggest(name, known);
  if (hint.empty() && !variables_.empty()) {
    hint = "the variables here are " + join(variables_ | std::views::keys);
  }
  throw Fault(name, concat("'", name, "' is not bound"), hint);
}

Code Checker::check_literal(const ast::Expr& expr) const {
  if (expr.value.is<Word>() && !fits({{"Any"}}, expr.value, Graph({}), environment_.dialects)) {
    throw Fault(expr.where,
                type_fault(expr.value, environment_.dialects).value_or("unknown literal"));
  }
  return {.where = expr.where, .value = expr.value};
}

Code Checker::check_call(const ast::Expr& expr) {
  const Where name = expr.where;
  if (name.find('.') != Where::npos) return check_build(expr);
  if (const auto number = negative_literal(expr)) return {.where = name, .value = *number};
  if (name == "and") return with_operands({.form = Code::Form::both}, expr);
  if (name == "or") return with_operands({.form = Code::Form::either}, expr);

  const auto& functions = environment_.scope.functions;
  if (const auto found = functions.find(name); found != functions.end()) {
    const Function& function = *found->second;
    require_arity(expr, function.arity);
    if (function.builds) note_build(name);
    call_depth_ = std::max(call_depth_, function.call_depth);
    return with_operands({.form = Code::Form::function, .function = &function}, expr);
  }
  if (const Builtin* builtin = find_builtin(name, expr.children.size())) {
    require_arity(expr, builtin->arity);
    return with_operands({.form = Code::Form::builtin, .builtin = builtin}, expr);
  }
  if (const WordDeclaration* word = environment_.dialects.find_word(name);
      word && word->is_type()) {
    require_arity(expr, name == "int" ? 1 : word->parameters.size());
    return with_operands({.form = Code::Form::word, .value = Word{word->name}}, expr);
  }
  std::vector<std::string> known = builtin_names();
  for (const auto& function : functions) known.push_back(function.first);
  const std::string hint = suggest(name, known);
  throw Fault(name, concat("unknown function '", name, "'"),
              hint.empty() ? "an operator's name has a dot, as in dialect.name" : hint);
}

Code Checker::check_build(const ast::Expr& expr) {
  const Operator& op = environment_.find_operator(expr.where);
  note_build(expr.where);
  Code code{.form = Code::Form::build, .where = expr.where, .op = &op};
  const auto given = arguments_of(op, expr, false);
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    code.operands.push_back(
        given[i] != nullptr
            ? check(*given[i])
            : Code{.where = expr.where, .value = parameter.fallback.value_or(Term())});
    check_constant(code.operands.back(), parameter);
  }
  return code;
}

Code Checker::check_search(const ast::Expr& expr) {
  const std::size_t outer = variables_.size();
  Code code{.form = Code::Form::test, .where = expr.where};
  if (expr.form == Form::test) {
    binding(Step::Form::let, expr.children[1], expr.children[0], code.steps);
  } else {
    code.form = Code::Form::comprehension;
    binding(Step::Form::each, expr.children[1], expr.children[2], code.steps);
    code.steps.push_back({.form = Step::Form::where, .code = query(expr.children[3])});
    code.operands.push_back(check(expr.children[0]));
  }
  variables_.resize(outer);
  return code;
}

Code Checker::with_operands(Code code, const ast::Expr& expr) {
  code.where = expr.where;
  for (const ast::Expr& child : expr.children) {
    if (!child.label.empty()) throw Fault(child.label, "only operators take arguments by name");
    code.operands.push_back(check(child));
  }
  return code;
}

void Checker::note_build(Where where) {
  if (!may_build_) {
    throw Fault(where, concat("'", where, "' would create a node, which only an edit may do"),
                "to test what defines a value, write 'VALUE is PATTERN'");
  }
  builds_ = true;
}

void Checker::check_constant(const Code& code, const Parameter& parameter) const {
  if (code.form != Code::Form::constant || code.value.is<Unknown>()) return;
  if (fits(parameter.kind, code.value, Graph({}), environment_.dialects)) return;
  throw Fault(code.where, concat("argument '", parameter.name, "' takes ",
                                 to_string(parameter.kind), ", not ", to_string(code.value)));
}

}  // namespace regraft
