#include "sema/definitions.hpp"

#include <algorithm>
#include <cctype>

#include "eval/evaluator.hpp"
#include "ir/text.hpp"
#include "sema/checker.hpp"
#include "syntax/tokens.hpp"

namespace regraft::impl {
namespace {

using ast::Verb;

/// With the limit on nesting, this bounds the evaluator's recursion.
constexpr std::size_t kLongestCallChain = 16;

/// What the subject and the object of each edit must be.
std::pair<Sort, Sort> sorts_of(Verb verb) {
  using namespace sort;
  switch (verb) {
    case Verb::insert: return {kAny, kNode};
    case Verb::clone:
    case Verb::move: return {kNode, kNode};
    case Verb::replace: return {kNode, kNode | kList};
    case Verb::redirect: return {kNode | kList, kNode};
    case Verb::retype: return {kNode, kWord};
    case Verb::erase:
    case Verb::tag: return {kNode, kAny};
    default: return {kAny, kAny};
  }
}

Action check_action(const ast::Action& syntax, Stage stage, Checker& checker);

/// What the edits bind ends with them.
std::vector<Action> check_block(std::span<const ast::Action> edits, Stage stage, Checker& checker) {
  const std::size_t outer = checker.mark();
  std::vector<Action> block;
  for (const ast::Action& edit : edits) block.push_back(check_action(edit, stage, checker));
  checker.leave(outer);
  return block;
}

Action check_action(const ast::Action& syntax, Stage stage, Checker& checker) {
  Action action{syntax.verb, syntax.where, std::string(syntax.name)};
  if (syntax.verb == Verb::branch) {
    action.subject = checker.query(*syntax.subject, sort::kTruth);
    action.body = check_block(syntax.body, stage, checker);
    action.otherwise = check_block(syntax.otherwise, stage, checker);
    return action;
  }
  const bool edits = syntax.verb != Verb::tag && syntax.verb != Verb::error;
  if (stage == Stage::layout && edits && syntax.verb != Verb::each)
    throw Fault(syntax.where, "a layout rule can only 'tag' a parameter or raise an 'error'");
  if (syntax.verb == Verb::each) {
    const std::size_t outer = checker.mark();
    checker.binding(Step::Form::each, *syntax.subject, *syntax.object, action.steps);
    action.body = check_block(syntax.body, stage, checker);
    checker.leave(outer);
    return action;
  }
  action.after = syntax.after;
  const bool subject_builds = syntax.verb == Verb::let || syntax.verb == Verb::insert;
  const bool object_builds = syntax.verb == Verb::replace || syntax.verb == Verb::redirect;
  const auto part = [&checker](const ast::Expr& expr, bool builds, Sort wanted) {
    return builds ? checker.action(expr, wanted) : checker.query(expr, wanted);
  };
  const auto [subject_sort, object_sort] = sorts_of(syntax.verb);
  action.subject =
      syntax.subject
          ? part(*syntax.subject, subject_builds, subject_sort)
          : Code{.form = Code::Form::variable, .where = syntax.where, .slot = Rule::kRoot};
  action.object = syntax.object ? part(*syntax.object, object_builds, object_sort)
                                : Code{.where = syntax.where, .value = true, .sort = sort::kTruth};
  if (syntax.verb == Verb::tag) checker.note_tag_set(syntax.name, action.object);
  if (subject_builds || syntax.verb == Verb::clone) {
    action.slot =
        syntax.name.empty() ? checker.reserve() : checker.define(syntax.name, action.subject.sort);
  }
  return action;
}

/// `ensure name: PATTERN => CONDITION` is a rule that raises an error where the condition may fail.
ast::Rule as_rule(const ast::Rule& ensure) {
  using ast::Expr;
  const ast::Action& claim = ensure.actions[0];
  if (claim.subject || !claim.object)
    throw Fault(claim.where, "'ensure' takes a condition after '=>'");
  const auto call = [](Where function, Expr argument) {
    return Expr{Expr::Form::call, function, {std::move(argument)}};
  };
  const Expr root{Expr::Form::name, "_root"};
  const Expr lead{.value = concat("'", ensure.name, "' does not hold at ")};
  ast::Rule rule = ensure;
  rule.once = true;
  rule.ensures = false;
  rule.pattern = {Expr::Form::named, root.where, {ensure.pattern}};
  rule.clauses.push_back(
      {ast::Clause::Form::where, {}, call("not", call("provable", *claim.object))});
  rule.actions[0] = {
      Verb::error, claim.where, {}, Expr{Expr::Form::call, "+", {lead, call("name", root)}},
      {},          false,       {}, {}};
  return rule;
}

/// Whether the steps only follow the root's arguments.
bool structural(const std::vector<Step>& steps) {
  return std::ranges::all_of(steps, [](const Step& step) {
    const bool plain =
        step.code.form == Code::Form::constant || step.code.form == Code::Form::variable;
    return plain && step.form != Step::Form::where && step.form != Step::Form::each &&
           std::ranges::all_of(step.branches, structural);
  });
}

/// A root is a whole node, or one result where the pattern has no alternatives.
void check_root(const std::vector<Step>& steps, Where where, bool in_alternative) {
  for (const Step& step : steps) {
    if (step.slot != Rule::kRoot || step.form == Step::Form::where) continue;
    if (step.form == Step::Form::equals || step.form == Step::Form::unpack) {
      throw Fault(where, "a rule's pattern must be an operator call or a new variable",
                  "an operator's name has a dot, as in dialect.name");
    }
    if (in_alternative && step.result)
      throw Fault(step.code.where, "alternatives at the root cannot choose a result");
    for (const auto& branch : step.branches) check_root(branch, where, true);
  }
}

Term read_option(std::string_view type, std::string text) {
  if (type == "str") return text;
  std::erase(text, ' ');
  if (type == "bytes") return read_size(text);
  if (type != "bool") return read_number(text);
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  if (text == "true" || text == "1" || text == "yes" || text == "on") return true;
  if (text == "false" || text == "0" || text == "no" || text == "off") return false;
  return None();
}

bool has_option_type(std::string_view type, const Term& value) {
  if (type == "bytes") return value.is<std::int64_t>() && value.as<std::int64_t>() >= 0;
  return (type == "int" && value.is<std::int64_t>()) || (type == "float" && value.is<double>()) ||
         (type == "bool" && value.is<bool>()) || (type == "str" && value.is<std::string>());
}

}  // namespace

Rule check_rule(const ast::Rule& syntax, Stage stage, const Environment& environment) {
  if (syntax.ensures) return check_rule(as_rule(syntax), stage, environment);
  Rule rule{std::string(syntax.name), syntax.name, syntax.once, syntax.required};
  rule.changes = {syntax.changes.begin(), syntax.changes.end()};
  rule.tolerance = syntax.tolerance;
  Checker checker(environment);
  checker.match(syntax.pattern, checker.reserve(1, sort::kNode), rule.steps);
  check_root(rule.steps, syntax.pattern.where, false);
  if (!rule.steps.empty()) rule.root_result = rule.steps[0].result;
  for (const ast::Clause& clause : syntax.clauses) {
    const bool offers = clause.form == ast::Clause::Form::offer;
    std::optional<std::size_t>& key = offers ? rule.offer : rule.order;
    if (!rule.once || key || (!offers && clause.form != ast::Clause::Form::order)) {
      checker.clauses({&clause, 1}, rule.steps);
      continue;
    }
    Code code =
        offers ? checker.price(clause) : checker.query(clause.value, sort::kNumber | sort::kList);
    key = rule.steps.size();
    rule.steps.push_back(
        {.form = Step::Form::let, .slot = checker.reserve(), .code = std::move(code)});
  }
  rule.actions = check_block(syntax.actions, stage, checker);
  rule.asks = checker.asks();
  checker.leave(0);
  rule.local = structural(rule.steps) && !syntax.actions[0].subject;
  rule.frame_size = checker.frame_size();
  return rule;
}

Function check_function(const ast::Function& syntax, const Environment& environment) {
  Checker checker(environment);
  List defaults;
  const std::span optional = std::span(syntax.parameters).last(syntax.defaults.size());
  for (const ast::Expr& given : syntax.defaults) {
    if (given.label != optional[defaults.size()])
      throw Fault(given.label, "parameters with defaults come last");
    const Code fallback = checker.folded(checker.query(given));
    if (fallback.form != Code::Form::constant) throw Fault(given.text, "a default is a constant");
    defaults.push_back(fallback.value);
  }
  for (const Where parameter : syntax.parameters) checker.define(parameter);
  Code body = checker.body(syntax);
  if (checker.call_depth() >= kLongestCallChain) {
    throw Fault(syntax.name,
                concat("functions may call each other at most ", kLongestCallChain, " deep"));
  }
  std::vector<Slot> tag_names = checker.tag_names();
  std::erase_if(tag_names, [&syntax](Slot slot) { return slot >= syntax.parameters.size(); });
  std::ranges::sort(tag_names);
  tag_names.erase(std::ranges::unique(tag_names).begin(), tag_names.end());
  return {syntax.parameters.size(), checker.frame_size(),     std::move(body),
          checker.builds(),         checker.call_depth() + 1, checker.inspects(),
          checker.asks(),           std::move(tag_names),     std::move(defaults)};
}

Term check_constant(const ast::Function& syntax, const Environment& environment) {
  const Function function = check_function(syntax, environment);
  if (function.builds || function.inspects) {
    throw Fault(syntax.name, concat("the constant '", syntax.name, "' depends on a graph"),
                concat("make it a function, as in 'def ", syntax.name, "() = …'"));
  }
  const Graph nothing({});
  List frame(function.frame_size);
  return Evaluator({nothing, environment.dialects}).evaluate(function.body, frame);
}

void check_pattern(const NamedPattern& pattern, const Environment& environment) {
  Checker checker(environment);
  std::vector<Step> steps;
  checker.expand(pattern, checker.reserve(), steps);
}

void check_type_rule(const ast::TypeRule& syntax, const Operator& op,
                     const Environment& environment, TypeRule& rule) {
  const auto add = [&](const std::optional<ast::Expr>& part, std::optional<Code>& code, Sort wanted,
                       std::initializer_list<std::string_view> extras) {
    if (!part) return;
    if (code) throw Fault(part->where, concat("this is already described for ", op.name));
    Checker checker(environment);
    for (const Parameter& parameter : op.parameters)
      checker.bind(parameter.name, checker.reserve());
    for (const std::string_view extra : extras) checker.bind(extra, checker.reserve());
    // A meaning may be spelt in other calls.
    code = &code == &rule.meaning ? checker.action(*part, wanted) : checker.query(*part, wanted);
    rule.frame_size = std::max(rule.frame_size, checker.frame_size());
    const bool is_remembered = extras.size() == 0 || &code == &rule.axes;
    rule.inspects = rule.inspects || (is_remembered && checker.inspects());
    if (&code == &rule.strides) rule.strides_inspect = checker.inspects();
  };
  add(syntax.condition, rule.condition, sort::kTruth, {});
  add(syntax.type, rule.type, sort::kWord | sort::kList | sort::kNone, {});
  add(syntax.strides, rule.strides, sort::kList, {"result"});
  add(syntax.region, rule.region, sort::kList, {"part"});
  add(syntax.elements, rule.elements, sort::kList, {"result"});
  add(syntax.axes, rule.axes, sort::kList, {"results", "arguments"});
  add(syntax.meaning, rule.meaning, sort::kAny, {"results", "arguments"});
  add(syntax.cost, rule.cost, sort::kNumber, {"result", "moved"});
  add(syntax.scratch, rule.scratch, sort::kNumber, {"result", "moved"});
}

Term check_option(const ast::Option& syntax, const std::optional<std::string>& given,
                  const Environment& environment) {
  const Where type = syntax.type;
  if (type != "int" && type != "bytes" && type != "float" && type != "bool" && type != "str") {
    throw Fault(type, concat("unknown type of option '", type, "'"),
                "the types are int, bytes, float, bool and str");
  }
  const Kind kind{{std::string(type)}};
  Checker checker(environment);
  const Slot slot = checker.reserve();
  const Code fallback = checker.query(syntax.fallback);
  checker.bind(syntax.name, slot);
  const Code condition =
      syntax.condition ? checker.query(*syntax.condition, sort::kTruth) : Code{.value = true};

  const Graph nothing({});
  Evaluator evaluator({nothing, environment.dialects});
  List frame(checker.frame_size());
  frame[slot] = normalized(kind, evaluator.evaluate(fallback, frame));
  const auto is_word = [&syntax](const Term& value) {
    return std::ranges::any_of(syntax.words,
                               [&](Where word) { return value == Term(read_string(word)); });
  };
  if (!has_option_type(type, frame[slot]) && !is_word(frame[slot])) {
    throw Fault(fallback.where, concat("this default is not of the type ", type));
  }
  if (given && is_word(*given)) {
    frame[slot] = *given;
  } else if (given) {
    try {
      frame[slot] = normalized(kind, read_option(type, *given));
    } catch (const Fault&) {
      frame[slot] = None();
    }
    if (!has_option_type(type, frame[slot])) {
      throw Fault(
          syntax.name,
          concat("option '", syntax.name, "' takes ", type, syntax.words.empty() ? "" : " or ",
                 join(syntax.words, " or "), ", not '", *given, "'"),
          type == "bytes" ? "write a size as in 4096, 64KiB or 1.5GiB" : "");
    }
  }
  // An earlier option that was refused is unknown, and has had its message.
  const bool follows_refusal = std::ranges::any_of(environment.scope.options, [&](const auto& o) {
    return o.first != syntax.name && o.second.value.template is<Unknown>();
  });
  const Outcome outcome = evaluator.condition(condition, frame);
  if (outcome == Outcome::no || (outcome != Outcome::yes && !follows_refusal)) {
    throw Fault(condition.where,
                concat("option '", syntax.name, "' cannot be ", to_string(frame[slot])));
  }
  return frame[slot];
}

}  // namespace regraft::impl
