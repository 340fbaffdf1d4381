#include "rewrite/definitions.hpp"

#include <algorithm>
#include <cctype>

#include "ir/text.hpp"
#include "rewrite/checker.hpp"
#include "rewrite/evaluator.hpp"
#include "syntax/tokens.hpp"

namespace regraft {
namespace {

using ast::Verb;

/// With the limit on nesting, this bounds the evaluator's recursion.
constexpr std::size_t kLongestCallChain = 16;

Action check_action(const ast::Action& syntax, Checker& checker) {
  Action action{syntax.verb, syntax.where, std::string(syntax.name)};
  action.after = syntax.after;
  const bool subject_builds = syntax.verb == Verb::let || syntax.verb == Verb::insert;
  const bool object_builds = syntax.verb == Verb::replace || syntax.verb == Verb::redirect;
  action.subject = {.form = Code::Form::variable, .where = syntax.where, .slot = Rule::kRoot};
  action.object = {.where = syntax.where, .value = true};
  if (syntax.subject) {
    action.subject =
        subject_builds ? checker.action(*syntax.subject) : checker.query(*syntax.subject);
  }
  if (syntax.object) {
    action.object = object_builds ? checker.action(*syntax.object) : checker.query(*syntax.object);
  }
  if (subject_builds || syntax.verb == Verb::clone) {
    action.slot = syntax.name.empty() ? checker.reserve() : checker.define(syntax.name);
  }
  return action;
}

/// How many operators deep the pattern is.
std::size_t pattern_depth(const std::vector<Step>& steps, std::size_t frame_size) {
  std::vector<std::size_t> depths(frame_size);
  std::size_t deepest = 0;
  for (const Step& step : steps) {
    const bool call = step.form == Step::Form::call;
    const std::size_t depth = depths[step.slot] + (call ? 1 : 0);
    std::fill_n(depths.begin() + step.first, call ? step.op->parameters.size() : step.count, depth);
    deepest = std::max(deepest, depth);
  }
  return deepest;
}

Term read_option(std::string_view type, std::string text) {
  if (type == "str") return text;
  std::erase(text, ' ');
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
  Rule rule{std::string(syntax.name), syntax.name, syntax.once, syntax.required};
  rule.changes = {syntax.changes.begin(), syntax.changes.end()};
  Checker checker(environment);
  checker.pattern(syntax.pattern, checker.reserve(), rule.steps);
  if (!rule.steps.empty()) {
    if (rule.steps[0].form != Step::Form::call) {
      throw Fault(syntax.pattern.where,
                  "a rule's pattern must be an operator call or a new variable",
                  "an operator's name has a dot, as in dialect.name");
    }
    rule.root = rule.steps[0].op;
    rule.root_result = rule.steps[0].result;
  }
  rule.depth = pattern_depth(rule.steps, checker.frame_size());
  for (const ast::Clause& clause : syntax.clauses) {
    if (clause.form == ast::Clause::Form::where) {
      rule.steps.push_back({.form = Step::Form::where, .code = checker.query(clause.value)});
    } else {
      const auto form = clause.form == ast::Clause::Form::let ? Step::Form::let : Step::Form::each;
      checker.binding(form, clause.pattern, clause.value, rule.steps);
    }
  }
  for (const ast::Action& action : syntax.actions) {
    if (stage == Stage::layout && action.verb != Verb::tag && action.verb != Verb::error) {
      throw Fault(action.where, "a layout rule can only 'tag' a parameter or raise an 'error'");
    }
    rule.actions.push_back(check_action(action, checker));
  }
  const auto structural = [](const Step& step) {
    return step.form != Step::Form::where && step.form != Step::Form::let &&
           step.form != Step::Form::each && step.code.operands.empty();
  };
  rule.local = std::ranges::all_of(rule.steps, structural) && !syntax.actions[0].subject;
  rule.frame_size = checker.frame_size();
  return rule;
}

Function check_function(const ast::Function& syntax, const Environment& environment) {
  Checker checker(environment);
  for (const Where parameter : syntax.parameters) checker.define(parameter);
  Code body = checker.action(syntax.body);
  if (checker.call_depth() >= kLongestCallChain) {
    throw Fault(syntax.name,
                concat("functions may call each other at most ", kLongestCallChain, " deep"));
  }
  return {syntax.parameters.size(), checker.frame_size(), std::move(body), checker.builds(),
          checker.call_depth() + 1};
}

void check_type_rule(const ast::TypeRule& syntax, const Operator& op,
                     const Environment& environment, TypeRule& rule) {
  const auto add = [&](const std::optional<ast::Expr>& part, std::optional<Code>& code,
                       bool typed) {
    if (!part) return;
    if (code) throw Fault(part->where, concat("this is already described for ", op.name));
    Checker checker(environment);
    for (const Parameter& parameter : op.parameters)
      checker.bind(parameter.name, checker.reserve());
    const Slot result = checker.reserve();
    if (typed) checker.bind("result", result);
    code = checker.query(*part);
    rule.frame_size = std::max(rule.frame_size, checker.frame_size());
  };
  add(syntax.condition, rule.condition, false);
  add(syntax.type, rule.type, false);
  add(syntax.strides, rule.strides, true);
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
  const Code condition = syntax.condition ? checker.query(*syntax.condition) : Code{.value = true};

  const Graph nothing({});
  const Evaluator evaluator({nothing, environment.dialects});
  List frame(checker.frame_size());
  frame[slot] = normalized(kind, evaluator.evaluate(fallback, frame));
  if (!has_option_type(type, frame[slot])) {
    throw Fault(fallback.where, concat("this default is not of the type ", type));
  }
  if (given) {
    try {
      frame[slot] = normalized(kind, read_option(type, *given));
    } catch (const Fault&) {
      frame[slot] = None();
    }
    if (!has_option_type(type, frame[slot])) {
      throw Fault(syntax.name,
                  concat("option '", syntax.name, "' takes ", type, ", not '", *given, "'"),
                  type == "bytes" ? "write a size as in 4096, 64KiB or 1.5GiB" : "");
    }
  }
  if (evaluator.condition(condition, frame) != Term(true)) {
    throw Fault(condition.where,
                concat("option '", syntax.name, "' cannot be ", to_string(frame[slot])));
  }
  return frame[slot];
}

}  // namespace regraft
