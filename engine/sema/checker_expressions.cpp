// The half of the checker that deals with expressions.
#include <algorithm>
#include <ranges>

#include "eval/evaluator.hpp"
#include "ir/kinds.hpp"
#include "ir/text.hpp"
#include "planning/offers.hpp"
#include "sema/builtin_table.hpp"
#include "sema/checker.hpp"
#include "syntax/suggestions.hpp"

namespace regraft::impl {
namespace {

using Form = ast::Expr::Form;

constexpr std::size_t kLargestFrame = 10'000;

void require_sort(const Code& code, Sort wanted) {
  if ((code.sort & wanted) != 0) return;
  const bool computes = code.builtin != nullptr && (wanted & sort::kNode) != 0 &&
                        code.builtin->name.find_first_of("+-*/") != Where::npos;
  throw Fault(
      code.where.empty() && !code.text.empty() ? code.text : code.where,
      concat("expected ", describe(wanted), ", but this is ", describe(code.sort)),
      computes ? "arithmetic is for numbers; only an operator's call computes with tensors" : "");
}

/// A comparison of things that can never be equal is a mistake, as in `dtype(x) == "f32"`.
void require_comparable(const Code& comparison) {
  const auto widened = [](Sort given) -> Sort {
    constexpr Sort kScalar = sort::kNumeric | sort::kTruth;
    return (given & kScalar) != 0 ? given | kScalar : given;
  };
  const Sort left = comparison.operands[0].sort;
  const Sort right = comparison.operands[1].sort;
  if ((widened(left) & widened(right)) != 0 || ((left | right) & sort::kNone) != 0) return;
  throw Fault(comparison.where,
              concat("this compares ", describe(left), " with ", describe(right)));
}

Code constant(Where where, const Term& value) {
  return {.where = where, .value = value, .sort = sort_of(value), .text = where};
}

bool is_arithmetic_on_constants(const Code& code) {
  const auto is_it = [&code](const Builtin& each) { return &each == code.builtin; };
  return code.form == Code::Form::constant ||
         (std::ranges::any_of(arithmetic_builtins(), is_it) &&
          std::ranges::all_of(code.operands, is_arithmetic_on_constants));
}

/// The declared words that an argument takes, if it takes nothing else.
std::vector<std::string> words_for(const Parameter* parameter, const Dialects& dialects) {
  if (parameter == nullptr) return {};
  std::vector<std::string> words = dialects.word_names();
  std::erase_if(words, [&](const std::string& name) {
    const WordDeclaration& word = *dialects.find_word(name);
    return (word.is_type() ? "Type" : word.kind) != parameter->kind.base.name;
  });
  return words;
}

/// A hint at the overloads of the operator that take such arguments, or nothing.
std::string fitting_overload(const Operator& op, std::span<const std::string_view> labels,
                             const Dialects& dialects) {
  const std::string stem = op.name.substr(0, op.name.find('.', op.name.find('.') + 1));
  std::vector<std::string> fitting;
  for (const std::string& name : dialects.operator_names()) {
    if (name != stem && !name.starts_with(stem + ".")) continue;
    try {
      bind_arguments(*dialects.find_operator(name), labels);
      fitting.push_back(name);
    } catch (const CallError&) {  // NOLINT(bugprone-empty-catch): it is no candidate
    }
  }
  return fitting.empty() ? "" : concat("these arguments would fit ", join(fitting, " or "));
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

std::vector<const ast::Expr*> Checker::arguments_of(const Operator& op, const ast::Expr& call,
                                                    bool partial) const {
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
    const std::string overload = fitting_overload(op, labels, environment_.dialects);
    throw Fault(error.argument && !culprit.label.empty() ? culprit.label : culprit.where,
                error.what(), overload.empty() ? error.hint : overload);
  }
}

void require_arity(const ast::Expr& call, std::size_t arity) {
  if (call.children.size() == arity) return;
  throw Fault(call.where, concat("'", call.where, "' takes ", counted(arity, "argument"), ", not ",
                                 call.children.size()));
}

Slot Checker::reserve(std::size_t count, Sort holds) {
  slots_.resize(slots_.size() + count, {holds});
  return static_cast<Slot>(slots_.size() - count);
}

void Checker::bind(std::string_view name, Slot slot) { variables_.push_back({name, slot, true}); }

Slot Checker::define(Where name, Sort holds) {
  if (std::ranges::count(variables_, name, &Variable::name) > 0) {
    throw Fault(name, concat("'", name, "' is already bound"));
  }
  bind(name, reserve(1, holds));
  return variables_.back().slot;
}

void Checker::leave(std::size_t mark) {
  for (const Variable& variable : variables_ | std::views::drop(mark)) {
    if (variable.used || variable.name.starts_with('_')) continue;
    // Here it is all too likely a misspelt word, such as float32, and would match every other.
    if (const auto words = words_for(slots_[variable.slot].parameter, environment_.dialects);
        !words.empty()) {
      throw Fault(
          variable.name,
          concat("'", variable.name, "' is not declared, and as a variable it is never used"),
          concat("write _ to match anything, or one of ", join(words)));
    }
    environment_.warn({variable.name, concat("'", variable.name, "' is never used"),
                       "write _ to match anything"});
  }
  variables_.resize(mark);
}

Code Checker::action(const ast::Expr& expr, Sort wanted) {
  may_build_ = true;
  Code code = check(expr);
  require_sort(code, wanted);
  return code;
}

Code Checker::query(const ast::Expr& expr, Sort wanted) {
  const bool before = std::exchange(may_build_, false);
  Code code = check(expr);
  may_build_ = before;
  require_sort(code, wanted);
  return code;
}

Code Checker::check(const ast::Expr& expr) {
  if (frame_size() > kLargestFrame) {
    throw Fault(expr.where,
                concat("a rule holds at most ", kLargestFrame, " variables and arguments"));
  }
  Code code = check_form(expr);
  code.text = expr.text;
  return code;
}

Code Checker::check_form(const ast::Expr& expr) {
  switch (expr.form) {
    case Form::literal: return check_literal(expr);
    case Form::name: return check_name(expr.where);
    case Form::call: return check_call(expr);
    case Form::list: return with_operands({.form = Code::Form::list, .sort = sort::kList}, expr);
    case Form::index: return check_index(expr);
    case Form::field: return check_field(expr);
    case Form::slice: return check_builtin(*find_builtin("[:]", 3), expr);
    case Form::conditional: {
      if (expr.children.size() != 3) throw Fault(expr.where, "this 'if' has no 'else'");
      Code code = with_operands({.form = Code::Form::conditional}, expr);
      require_sort(code.operands[1], sort::kTruth);
      code.sort = code.operands[0].sort | code.operands[2].sort;
      return code;
    }
    case Form::comprehension:
    case Form::test: return check_search(expr);
    case Form::typed: {
      if (expr.children[0].form != Form::call) return check(expr.children[0]);
      Code code = check_build(expr.children[0]);
      code.operands.push_back(query(expr.children[1], sort::kWord | sort::kList));
      return code;
    }
    case Form::either:
      throw Fault(expr.where, "this belongs in a pattern", "between conditions, write 'or'");
    case Form::named:
      throw Fault(expr.text, "this belongs in a pattern",
                  "'@' names a match; a product of matrices is an operator's call");
    default: throw Fault(expr.where, "this belongs in a pattern");
  }
}

std::optional<Code> Checker::find_name(Where name) {
  for (Variable& variable : variables_ | std::views::reverse) {
    if (variable.name != name) continue;
    variable.used = true;
    return Code{.form = Code::Form::variable,
                .where = name,
                .slot = variable.slot,
                .sort = slots_[variable.slot].sort,
                .text = name};
  }
  if (const auto option = scope_->options.find(name); option != scope_->options.end()) {
    Code code = constant(name, option->second.value);
    if (option->second.mixed) code.sort = sort::kAny;
    return code;
  }
  if (environment_.dialects.find_word(name) != nullptr)
    return constant(name, Word{std::string(name)});
  // In a pattern this would be a new variable, which matches anything.
  if (name.starts_with("“") || name.starts_with("‘"))
    throw Fault(name, concat("unexpected ", name), "a string stands in straight double quotes");
  return std::nullopt;
}

Code Checker::folded(Code code) const {
  if (code.form == Code::Form::constant || !is_arithmetic_on_constants(code)) return code;
  const Graph nothing({});
  const Term value = Evaluator({nothing, environment_.dialects}).evaluate(code, {});
  return {.where = code.where, .value = value, .sort = code.sort, .text = code.text};
}

Code Checker::check_name(Where name) {
  if (auto code = find_name(name)) return *std::move(code);
  if (name == "_") throw Fault(name, "'_' belongs in a pattern");
  std::vector<std::string> known = environment_.dialects.word_names();
  for (const Variable& variable : variables_) known.emplace_back(variable.name);
  for (const auto& option : scope_->options) known.push_back(option.first);
  std::string hint = suggest_abbreviation(environment_.dialects, name);
  if (name == "null" || name == "nil") hint = "write none";
  if (hint.empty()) hint = suggest(name, known);
  if (hint.empty() && !variables_.empty())
    hint = "the variables here are " + join(variables_, ", ", &Variable::name);
  throw Fault(name, concat("'", name, "' is not bound"), hint);
}

Code Checker::check_literal(const ast::Expr& expr) const {
  if (expr.value.is<Word>() && !fits({{"Any"}}, expr.value, Graph({}), environment_.dialects)) {
    const Where before = expr.text.substr(0, expr.text.find(':'));
    if (before != expr.text && std::ranges::count(variables_, before, &Variable::name) > 0) {
      throw Fault(expr.text, concat("'", expr.text, "' reads as a device, such as cuda:1"),
                  "in a slice, put spaces around the colon");
    }
    throw Fault(expr.where,
                type_fault(expr.value, environment_.dialects).value_or("unknown literal"));
  }
  return constant(expr.where, expr.value);
}

Code Checker::check_call(const ast::Expr& expr) {
  const Where name = expr.where;
  if (name.find('.') != Where::npos) return check_build(expr);
  if (const auto number = negative_literal(expr)) return constant(name, *number);
  if (name == "and" || name == "or") {
    Code code = with_operands(
        {.form = name == "and" ? Code::Form::both : Code::Form::either, .sort = sort::kTruth},
        expr);
    for (const Code& operand : code.operands) require_sort(operand, sort::kTruth);
    return code;
  }
  const auto& functions = scope_->functions;
  if (const auto found = functions.find(name); found != functions.end()) {
    const Function& function = *found->second;
    const std::size_t omitted = function.arity - expr.children.size();
    if (omitted > function.defaults.size()) require_arity(expr, function.arity);
    if (function.builds) note_build(name);
    call_depth_ = std::max(call_depth_, function.call_depth);
    inspects_ = inspects_ || function.inspects;
    asks_ |= function.asks;
    Code code = with_operands(
        {.form = Code::Form::function, .function = &function, .sort = function.body.sort}, expr);
    for (const Term& fallback : std::span(function.defaults).last(omitted))
      code.operands.push_back(constant({}, fallback));
    for (const Slot parameter : function.tag_names) note_tag_name(code.operands[parameter]);
    return code;
  }
  if (environment_.dialects.find_word(name) == nullptr) {
    if (name == "constant") return check_build(expr);
    if (name == "call") return check_named_build(expr);
    if (name == "nest") return check_nest(expr);
    if (name == "inline") return check_unnest(expr);
    if (name == "fold") return check_fold(expr);
  }
  if (name == "near") {
    throw Fault(name, "'near' belongs in a pattern", "in a condition, write close(a, b)");
  }
  if (const Builtin* builtin = find_builtin(name, expr.children.size()))
    return check_builtin(*builtin, expr);
  if (const WordDeclaration* word = environment_.dialects.find_word(name);
      word && word->is_type()) {
    require_arity(expr, name == "int" ? 1 : word->parameters.size());
    return with_operands({.form = Code::Form::word, .value = Word{word->name}, .sort = sort::kWord},
                         expr);
  }
  std::vector<std::string> known = builtin_names();
  for (const auto& function : functions) known.push_back(function.first);
  std::string hint = suggest_dialect(environment_.dialects, name);
  if (name == "pow") hint = "a power is written with '**'";
  if (hint.empty()) hint = suggest(name, known);
  throw Fault(name, concat("unknown function '", name, "'"),
              hint.empty()
                  ? "an operator's name has a dot, and a library's function needs 'use lib.NAME'"
                  : hint);
}

Code Checker::check_builtin(const Builtin& builtin, const ast::Expr& expr) {
  if (expr.children.size() != builtin.arity()) {
    std::vector<std::string> counts;
    for (std::size_t count = 0; count <= builtin.parameters.size(); ++count) {
      if (find_builtin(builtin.name, count)->arity() == count) counts.push_back(concat(count));
    }
    if (counts.size() > 1) {
      throw Fault(expr.where, concat("'", expr.where, "' takes ", join(counts, " or "),
                                     " arguments, not ", expr.children.size()));
    }
  }
  require_arity(expr, builtin.arity());
  Code code = with_operands(
      {.form = Code::Form::builtin, .builtin = &builtin, .sort = builtin.result}, expr);
  for (std::size_t i = 0; i < code.operands.size(); ++i)
    require_sort(code.operands[i], builtin.parameters.at(i));
  if (builtin.name == "==" || builtin.name == "!=") {
    require_comparable(code);
    check_tag_comparison(code.operands[0], code.operands[1]);
    check_tag_comparison(code.operands[1], code.operands[0]);
  }
  if (builtin.name == "tag_of") note_tag_name(code.operands[1]);
  inspects_ = inspects_ || inspects_graph(builtin);
  asks_ |= {builtin.name == "effort", builtin.name == "whole_step"};
  return code;
}

/// An item of a list, a result of a node, or a tensor type such as `f32[2, n]`.
Code Checker::check_index(const ast::Expr& expr) {
  const ast::Expr& subject = expr.children[0];
  const Dialects& dialects = environment_.dialects;
  const std::optional<Code> named =
      subject.form == Form::name ? find_name(subject.where) : std::nullopt;
  const Word* word = named ? named->value.get<Word>() : nullptr;
  if (word == nullptr || !dialects.find_word(word->name)->is_type()) {
    if (expr.children.size() == 2 && expr.value.is<None>())
      return check_builtin(*find_builtin("[]", 2), expr);
    check(subject);
    throw Fault(expr.children.size() > 2 ? expr.children[2].text : expr.where, "expected one index",
                "only a dtype takes sizes, as in f32[2, 3]");
  }
  const Term device = expr.value.is<None>() ? Word{std::string(kDefaultDevice)} : expr.value;
  if (const auto fault = type_fault(TensorType{word->name, {}, device.as<Word>().name}, dialects))
    throw Fault(expr.text, *fault);
  Code sizes{.form = Code::Form::list, .where = expr.where, .sort = sort::kList};
  for (const ast::Expr& size : expr.children | std::views::drop(1)) {
    const Code& own = sizes.operands.emplace_back(folded(query(size, sort::kNumeric)));
    const auto* whole = own.value.get<std::int64_t>();
    if (own.form == Code::Form::constant &&
        (own.value.is<double>() || (whole != nullptr && *whole < 0))) {
      throw Fault(
          size.text, concat("a size is a whole number from 0, not ", to_string(own.value)),
          own.value.is<double>() ? "'//' divides to a whole number" : "an unknown size is '?'");
    }
  }
  return {.form = Code::Form::builtin,
          .where = subject.where,
          .builtin = find_builtin("partial_type", 3),
          .operands = {*named, std::move(sizes), constant({}, device)},
          .sort = sort::kWord};
}

/// `fold(total=0, [total + x for x in xs])`
Code Checker::check_fold(const ast::Expr& expr) {
  if (expr.children.size() != 2 || expr.children[0].label.empty() ||
      expr.children[1].form != Form::comprehension || expr.children[1].children.size() > 4) {
    throw Fault(expr.where, "'fold' takes a named start, and a comprehension with no 'while'",
                "as in fold(total=0, [total + x for x in xs])");
  }
  Code start = check(expr.children[0]);
  const std::size_t outer = mark();
  const Slot so_far = define(expr.children[0].label);
  Code code = check_search(expr.children[1]);
  leave(outer);
  code.form = Code::Form::fold;
  code.slot = so_far;
  code.sort = start.sort | code.operands[0].sort;
  code.operands.push_back(std::move(start));
  return code;
}

Code Checker::check_field(const ast::Expr& expr) {
  const Dialects& dialects = environment_.dialects;
  if (dialects.find_operator(expr.text) != nullptr)
    throw Fault(expr.text, concat("expected '(' and the operator's arguments after ", expr.text));
  if (const ast::Expr& owner = expr.children[0];
      owner.form == Form::name && !find_name(owner.where)) {
    const Where last = expr.where.substr(1);  // as in torch.float32
    const std::string hint = dialects.find_word(last) != nullptr
                                 ? concat("write just ", last)
                                 : suggest_abbreviation(dialects, last);
    if (!hint.empty()) throw Fault(expr.text, concat("'", expr.text, "' is not declared"), hint);
  }
  Code code = with_operands(
      {.form = Code::Form::builtin, .builtin = find_builtin(".", 3), .sort = sort::kAny}, expr);
  require_sort(code.operands[0], sort::kNode | sort::kList);
  const std::string name(expr.where.substr(1));
  const auto declared = scope_->fields.find(name);
  const bool in_lists = declared != scope_->fields.end();
  if (!in_lists && !dialects.has_parameter(name)) {
    std::vector<std::string> fields;
    fields.reserve(scope_->fields.size());
    for (const auto& field : scope_->fields) fields.push_back(field.first);
    const std::string hint = suggest(name, fields);
    throw Fault(expr.where, concat("no operator has an argument '", name, "'"),
                hint.empty() ? "for a position in a list, declare its name with 'fields'" : hint);
  }
  const Code& subject = code.operands[0];
  const bool is_operand = subject.form == Code::Form::variable &&
                          slots_[subject.slot].parameter != nullptr &&
                          !slots_[subject.slot].is_call;
  if (is_operand && !in_lists && (name == "shape" || name == "dtype" || name == "device")) {
    environment_.warn(
        {expr.text,
         concat("this is the argument '", name, "' of whatever call gives ", subject.text),
         concat("for the value's own, write ", name, "(", subject.text, ")")});
  }
  code.operands.push_back(constant({}, name));
  code.operands.push_back(constant({}, in_lists ? Term(declared->second) : Term()));
  inspects_ = true;
  return code;
}

Code Checker::price(const ast::Clause& offer) {
  Code code{.form = Code::Form::builtin, .where = offer.pattern.where, .builtin = &price_builtin()};
  code.operands = {query(offer.pattern, sort::kNumeric), query(offer.value, sort::kNumeric)};
  return code;
}

void Checker::note_tag_name(const Code& name) {
  if (name.form == Code::Form::variable) tag_names_.push_back(name.slot);
  if (name.form == Code::Form::constant && name.value.is<std::string>())
    environment_.tags.note_read(name.value.as<std::string>(), name.text);
}

void Checker::note_tag_set(Where tag, const Code& value) const {
  const std::string name(tag);
  environment_.tags.note_set(name, tag);
  if (const auto fault = environment_.tags.misfit(name, value)) environment_.warn(*fault);
}

void Checker::check_tag_comparison(const Code& read, const Code& other) const {
  if (read.builtin == nullptr || read.builtin->name != "tag_of") return;
  const auto* name = read.operands[1].value.get<std::string>();
  if (name == nullptr) return;
  if (const auto fault = environment_.tags.misfit(*name, other)) environment_.warn(*fault);
}

Code Checker::check_build(const ast::Expr& expr) {
  const Operator& op = environment_.find_operator(expr.where);
  note_build(expr.where);
  Code code{.form = Code::Form::build, .where = expr.where, .op = &op, .sort = sort::kNode};
  const auto given = arguments_of(op, expr, false);
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    code.operands.push_back(
        given[i] != nullptr
            ? check(*given[i])
            : Code{.where = expr.where, .value = parameter.fallback.value_or(Term())});
    check_argument(code.operands.back(), parameter);
  }
  return code;
}

Code Checker::check_named_build(const ast::Expr& expr) {
  require_arity(expr, 3);
  note_build(expr.where);
  Code code = with_operands({.form = Code::Form::call, .sort = sort::kNode}, expr);
  require_sort(code.operands[0], sort::kText);
  require_sort(code.operands[1], sort::kList);
  require_sort(code.operands[2], sort::kList);
  return code;
}

Code Checker::check_nest(const ast::Expr& expr) {
  require_arity(expr, 2);
  note_build(expr.where);
  Code code = with_operands({.form = Code::Form::nest, .sort = sort::kList}, expr);
  for (const Code& operand : code.operands) require_sort(operand, sort::kList);
  return code;
}

Code Checker::check_unnest(const ast::Expr& expr) {
  require_arity(expr, 2);
  note_build(expr.where);
  Code code = with_operands({.form = Code::Form::unnest, .sort = sort::kList}, expr);
  require_sort(code.operands[0], sort::kWord);
  require_sort(code.operands[1], sort::kList);
  return code;
}

Code Checker::check_search(const ast::Expr& expr) {
  const std::size_t outer = mark();
  Code code{.form = Code::Form::test, .where = expr.where, .sort = sort::kTruth};
  if (expr.form == Form::test) {
    binding(Step::Form::let, expr.children[1], expr.children[0], code.steps);
  } else {
    code.form = Code::Form::comprehension;
    code.sort = sort::kList;
    const Step::Form source = expr.value.is<None>()          ? Step::Form::each
                              : expr.value == Term("before") ? Step::Form::before
                                                             : Step::Form::after;
    binding(source, expr.children[1], expr.children[2], code.steps);
    Code filter = query(expr.children[3], sort::kTruth);
    code.steps.push_back({.form = Step::Form::where, .code = std::move(filter)});
    code.operands.push_back(check(expr.children[0]));
    if (expr.children.size() > 4) {
      code.steps.front().in_order = true;
      code.slot = reserve(1, sort::kList);
      variables_.push_back({"taken", code.slot, false});
      code.operands.push_back(query(expr.children[4], sort::kTruth));
      code.value = variables_.back().used;
      variables_.pop_back();
    }
  }
  leave(outer);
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

void Checker::check_argument(const Code& code, const Parameter& parameter) const {
  if (code.form != Code::Form::constant) require_sort(code, sort_of(parameter.kind));
  if (code.form != Code::Form::constant || code.value.is<Unknown>()) return;
  if (fits(parameter.kind, code.value, Graph({}), environment_.dialects)) return;
  throw Fault(code.where, concat("argument '", parameter.name, "' takes ",
                                 to_string(parameter.kind), ", not ", to_string(code.value)));
}

}  // namespace regraft::impl
