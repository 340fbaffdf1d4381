#include "outline.hpp"

#include <pybind11/stl.h>

#include <algorithm>
#include <set>

#include "terms.hpp"

namespace regraft::impl::python {
namespace {

namespace py = pybind11;

py::object make(const char* name, const auto&... fields) {
  return py::module_::import("regraft._verify.outline").attr(name)(fields...);
}

py::object signature(const Operator& op) {
  py::list parameters;
  for (const Parameter& parameter : op.parameters) {
    const Kind& kind = parameter.kind;
    parameters.append(make("Parameter", parameter.name, kind.base.name, kind.list, kind.optional,
                           to_python(Graph({}), parameter.fallback.value_or(Unknown()))));
  }
  py::list results;
  for (const Kind& kind : op.results) results.append(kind.base.name);
  return make("Signature", op.name, parameters, results);
}

bool involves_ranks(const Operator* op) {
  return op != nullptr && (op->traits.collective || op->traits.waits);
}

/// The literals, options and operators that a rule mentions, in the functions that it calls too.
class Mentions {
 public:
  Mentions(const RuleSet& rules, const Rule& rule) : rules_(rules) {
    visit(rule.steps);
    visit(rule.actions);
  }

  List literals;
  std::set<std::string> options;
  bool collective = false, edits = false, raises = false;

 private:
  void visit(const Code& code) {
    if (code.form == Code::Form::constant && !code.text.empty()) {
      literals.push_back(code.value);
      if (rules_.options.contains(std::string(code.where))) options.emplace(code.where);
    }
    collective = collective || involves_ranks(code.op);
    if (code.function != nullptr && functions_.insert(code.function).second)
      visit(code.function->body);
    for (const Code& operand : code.operands) visit(operand);
    visit(code.steps);
  }

  void visit(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      collective = collective || involves_ranks(step.op);
      visit(step.code);
      for (const auto& branch : step.branches) visit(branch);
    }
  }

  void visit(const std::vector<Action>& actions) {
    using enum ast::Verb;
    for (const Action& action : actions) {
      raises = raises || action.verb == error;
      edits = edits || (action.verb != error && action.verb != tag && action.verb != each &&
                        action.verb != branch);
      visit(action.subject);
      visit(action.object);
      visit(action.steps);
      visit(action.body);
      visit(action.otherwise);
    }
  }

  const RuleSet& rules_;
  std::set<const Function*> functions_;
};

void add_constraints(const std::vector<Step>& steps, py::list& all);

/// The `is` tests that must hold for the condition to.
void add_tests(const Code& condition, py::list& all) {
  if (condition.form == Code::Form::test) add_constraints(condition.steps, all);
  if (condition.form != Code::Form::both) return;
  for (const Code& operand : condition.operands) add_tests(operand, all);
}

/// The part of a match that says what the graph must look like. What is computed is left out.
void add_constraints(const std::vector<Step>& steps, py::list& all) {
  using enum Step::Form;
  for (const Step& step : steps) {
    const Code& code = step.code;
    if (step.form == call) {
      all.append(make("Call", step.slot, signature(*step.op), step.result, step.first));
    } else if (step.form == unpack) {
      all.append(make("Items", step.slot, step.first, step.count, step.open));
    } else if (step.form == choice) {
      py::list branches;
      for (const auto& branch : step.branches) {
        py::list inner;
        add_constraints(branch, inner);
        branches.append(inner);
      }
      all.append(make("Choice", step.slot, branches));
    } else if (step.form == where) {
      add_tests(code, all);
    } else if (step.form != each && code.form == Code::Form::variable) {
      all.append(make("Same", step.slot, code.slot));
    } else if (step.form != each && code.form == Code::Form::constant) {
      all.append(make("Literal", step.slot, to_python(Graph({}), code.value)));
    }
  }
}

Stage stage_of(const RuleSet& rules, const Rule& rule) {
  const auto pass = std::ranges::find_if(rules.passes, [&rule](const Pass& each) {
    return std::ranges::count(each.rules(), &rule) > 0;
  });
  return pass != rules.passes.end() ? pass->stage() : Stage::step;
}

}  // namespace

py::object outline(const RuleSet& rules, std::size_t index) {
  const Rule& rule = rules.rules.at(index);
  const Mentions mentions(rules, rule);
  py::list constraints;
  add_constraints(rule.steps, constraints);
  return make("Rule", index, rule.name, rules.sources.location(rule.where), constraints,
              to_python(Graph({}), mentions.literals), mentions.options, rule.tolerance,
              mentions.edits, mentions.collective, mentions.raises || rule.required,
              to_string(stage_of(rules, rule)), std::ranges::count(rule.changes, kGradients) > 0);
}

}  // namespace regraft::impl::python
