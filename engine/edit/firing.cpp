#include "edit/firing.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "edit/refusal.hpp"
#include "ir/partial_types.hpp"

namespace regraft::impl {
namespace {

/// What a transaction takes beside its edits, and what taking one back does.
constexpr std::size_t kStepsPerFiring = 10;
constexpr std::size_t kStepsPerRefusal = 300;

/// Whether a constant that the code makes may be an operand of another new node.
bool makes_operands(const Code& code) {
  if (code.form == Code::Form::conditional)
    return makes_operands(code.operands[0]) || makes_operands(code.operands[2]);
  if (code.form == Code::Form::let) return makes_operands(code.operands[0]);
  if (code.form == Code::Form::function) return makes_operands(code.function->body);
  return code.form == Code::Form::call ||
         (code.form == Code::Form::build && code.op->role != Role::constant);
}

}  // namespace

Firing::Firing(Workspace& workspace, RefusalHandler on_refusal, Mode mode)
    : graph_(workspace.graph),
      work_limit_(workspace.work_limit),
      typing_(workspace.typing),
      editor_(workspace, observations_),
      evaluator_(
          workspace.context(&observations_),
          [this](const Code& code, std::span<Term> operands) { return build(code, operands); }),
      on_refusal_(std::move(on_refusal)),
      mode_(mode) {}

bool Firing::start(const Rule& rule, NodeId node) {
  if (poll_) poll_();
  if (rule.root_result && *rule.root_result >= graph_.result_count(node)) return false;
  if (frame_.size() < rule.frame_size) frame_.resize(rule.frame_size);
  rule_ = &rule;
  root_ = node;
  work_limit_.hand_to(rule);
  frame_[Rule::kRoot] =
      rule.root_result ? graph_.result(node, *rule.root_result) : handle(graph_, node);
  evaluator_.restart();
  observations_.sizes.clear();
  observations_.nodes.clear();
  observations_.local = {};
  return true;
}

std::optional<Firing::Key> Firing::key(const Rule& rule, NodeId node) {
  if (!start(rule, node)) return std::nullopt;
  const std::span steps = std::span(rule.steps).first(*std::max(rule.order, rule.offer) + 1);
  if (evaluator_.search(steps, frame_, [] { return Outcome::yes; }) != Outcome::yes)
    return std::nullopt;
  Key key;
  for (const std::optional<std::size_t> part : {rule.offer, rule.order}) {
    if (!part) continue;
    const Term& given = frame_[steps[*part].slot];
    for (const Term& item : given.is<List>() ? given.as<List>() : List{given}) {
      const Term found = normalized({{"float"}}, item);
      if (found.is<Size>() || found.is<Unknown>()) return std::nullopt;
      if (!found.is<double>() || std::isnan(found.as<double>()))
        throw Fault(steps[*part].code.where, Misuse("a number", found, graph_).what());
      key.push_back(found.as<double>());
    }
  }
  return key;
}

bool Firing::attempt(const Rule& rule, NodeId node) {
  if (!start(rule, node)) return false;
  const auto accept = [this] { return carry_out() ? Outcome::yes : Outcome::no; };
  return evaluator_.search(rule.steps, frame_, accept) == Outcome::yes;
}

bool Firing::carry_out() {
  work_limit_.spend(kStepsPerFiring);
  // The standard sets give the same result with PyTorch and without.
  typing_.set_patient(!rule_->standard);
  editor_.begin(rule_->changes);
  editor_.note_matched(root_);
  note_matches();
  const std::size_t depth = evaluator_.matched().size();
  try {
    for (const Action& action : rule_->actions) perform(action);
    return mode_ == Mode::real ? editor_.commit() : editor_.rehearse();
  } catch (const Refusal& refusal) {
    editor_.roll_back();
    evaluator_.unwind(depth);
    ++refusals_;
    work_limit_.spend(kStepsPerRefusal);
    on_refusal_(*rule_, root_, refusal.what());
    return false;
  } catch (...) {
    editor_.roll_back();
    throw;
  }
}

void Firing::note_matches() {
  for (const NodeId node : evaluator_.matched()) editor_.note_matched(node);
}

void Firing::perform(const Action& action) {
  using enum ast::Verb;
  work_limit_.spend(1);
  site_ = root_;
  tags_ = {};
  replaced_ = {};
  switch (action.verb) {
    case insert: site_ = position(action); [[fallthrough]];
    case let:
      frame_[action.slot] = known(action.subject);
      if (const auto* made = frame_[action.slot].get<ValueId>())
        editor_.suggest_name(*made, action.name);
      break;
    case clone: this->clone(action); break;
    case move: editor_.move(node(action.subject), position(action)); break;
    case replace: this->replace(action); break;
    case redirect: this->redirect(action); break;
    case retype:
      editor_.retype(value(action.subject, known(action.subject)), known(action.object));
      break;
    case erase: editor_.erase(node(action.subject)); break;
    case tag: editor_.tag(node(action.subject), action.name, known(action.object)); break;
    case each: {
      const auto run_body = [&] {
        note_matches();
        for (const Action& inner : action.body) perform(inner);
        return Outcome::no;
      };
      if (evaluator_.search(action.steps, frame_, run_body) == Outcome::undecided) {
        refuse("what this 'for' goes over is not known here");
      }
      break;
    }
    case branch: {
      const Outcome holds = evaluator_.condition(action.subject, frame_);
      if (holds == Outcome::undecided) refuse("whether this 'if' holds is not known here");
      for (const Action& inner : holds == Outcome::yes ? action.body : action.otherwise)
        perform(inner);
      break;
    }
    case error: {
      const Term message = known(action.subject);
      throw Raised(*rule_, action.where,
                   message.is<std::string>() ? message.as<std::string>()
                                             : to_string(message, graph_.namer()));
    }
  }
}

void Firing::replace(const Action& action) {
  const Term old = known(action.subject);
  site_ = node_of(graph_, old);
  if (!site_ || old.is<UseId>())
    throw Fault(action.where, Misuse("a value or a node", old, graph_).what());
  const NodeId replaced = site_;
  tags_ = graph_.op(replaced).role == Role::call ? graph_.tags(replaced) : Tags();
  if (old.is<ValueId>() && !makes_operands(action.object)) replaced_ = old.as<ValueId>();
  const Term replacement = known(action.object);
  if (old.is<ValueId>() && !replacement.is<List>()) {
    editor_.replace(old.as<ValueId>(), value(action.object, replacement));
    return;
  }
  List values = replacement.is<List>() ? replacement.as<List>() : List{replacement};
  if (const auto* made = replacement.get<NodeId>()) {
    if (*made == replaced) return;
    values = result_list(graph_, *made);
  }
  if (values.size() != graph_.result_count(replaced)) {
    refuse(describe(graph_, replaced), " has ", counted(graph_.result_count(replaced), "result"),
           ", but its replacement has ", values.size());
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    editor_.replace(graph_.result(replaced, i), value(action.object, values[i]));
  }
  if (values.empty()) editor_.erase(replaced);
}

void Firing::clone(const Action& action) {
  const Term original = known(action.subject);
  const NodeId source = node(action.subject);
  const NodeId copy = editor_.clone(source, position(action));
  for (std::size_t i = 0; i < graph_.result_count(copy); ++i) {
    editor_.suggest_name(graph_.result(copy, i), action.name, graph_.result(source, i));
  }
  const auto* result = original.get<ValueId>();
  frame_[action.slot] =
      result ? graph_.result(copy, graph_.result_index(*result)) : handle(graph_, copy);
}

void Firing::redirect(const Action& action) {
  const Term given = known(action.subject);
  std::vector<UseId> uses;
  for (const Term& use : given.is<List>() ? given.as<List>() : List{given}) {
    if (!use.is<UseId>()) {
      throw Fault(action.subject.where, Misuse("a use or a list of uses", use, graph_).what(),
                  "uses(v) gives the uses of a value, and grad(p) the use that is p's gradient");
    }
    uses.push_back(use.as<UseId>());
  }
  editor_.redirect(uses, value(action.object, known(action.object)));
}

Term Firing::build(const Code& code, std::span<Term> operands) {
  if (code.form == Code::Form::call) return build_named(code, operands);
  if (code.form == Code::Form::nest) return nest(code, operands);
  if (code.form == Code::Form::unnest) return unnest(code, operands);
  if (code.op->role == Role::constant) return make_constant(code, operands);
  const std::size_t count = code.op->parameters.size();
  const Term* annotation = operands.size() > count ? &operands.back() : nullptr;
  const NodeId made = editor_.build(*code.op, operands.first(count), annotation, site_, tags_);
  if (!made) {
    throw Fault(code.where, concat("nothing tells the type that ", code.op->name, " gives"),
                concat("annotate the call, as in ", code.op->name,
                       "(…) : type(x), or add 'gives TYPE' to its declaration"));
  }
  return code.op->variadic() ? Term(made) : handle(graph_, made);
}

/// With no annotation, it has the type of the value that it replaces.
Term Firing::make_constant(const Code& code, std::span<Term> operands) {
  if (operands.size() == 1 && !replaced_) {
    throw Fault(code.where, "nothing tells the type of this constant",
                "annotate it, as in constant([1.0, 2.0]) : f32[2]");
  }
  Term type = operands.size() > 1 ? operands[1] : graph_.type(replaced_);
  if (const auto* tensor = type.get<TensorType>())
    type = TensorType{tensor->dtype, tensor->shape, tensor->device};
  if (is_partial(type)) refuse("a constant cannot have the type ", to_string(type));
  return handle(graph_, editor_.build(*code.op, operands.first(1), &type, site_, {}));
}

Term Firing::build_named(const Code& code, std::span<const Term> operands) {
  if (std::ranges::any_of(operands, &Term::is<Unknown>))
    refuse("'call' has an unknown argument here");
  const Call given(evaluator_.context(), operands);
  const Operator* op = evaluator_.context().dialects.find_operator(given.text(0));
  if (op == nullptr || op->role != Role::call)
    throw Fault(code.operands[0].where,
                concat("there is no operator '", given.text(0), "' to call"));
  if (given.list(1).size() != op->parameters.size()) {
    throw Fault(code.operands[1].where,
                concat(op->name, " takes ", counted(op->parameters.size(), "argument"), ", not ",
                       given.list(1).size()));
  }
  const NodeId made = editor_.build_typed(*op, given.list(1), given.list(2), site_, tags_);
  // It most likely stands for the node whose place it takes.
  for (std::size_t i = 0; i < graph_.result_count(made) && i < graph_.result_count(root_); ++i)
    editor_.suggest_name(graph_.result(made, i), "own", graph_.result(root_, i));
  return op->variadic() ? Term(made) : handle(graph_, made);
}

Term Firing::nest(const Code& code, std::span<const Term> operands) {
  if (std::ranges::any_of(operands, &Term::is<Unknown>))
    refuse("'nest' has an unknown argument here");
  const Call given(evaluator_.context(), operands);
  const auto [name, captured] = editor_.nest(values(code.operands[0], given.list(0)),
                                             values(code.operands[1], given.list(1)));
  return List{name, List(captured.begin(), captured.end())};
}

Term Firing::unnest(const Code& code, std::span<const Term> operands) {
  if (std::ranges::any_of(operands, &Term::is<Unknown>))
    refuse("'inline' has an unknown argument here");
  const Call given(evaluator_.context(), operands);
  const auto* named = given[0].get<GraphName>();
  const Graph* body = named ? evaluator_.context().module->find_graph(named->name) : nullptr;
  if (body == nullptr) throw Misuse("a graph", given[0], graph_);
  return editor_.unnest(*body, values(code.operands[1], given.list(1)), site_);
}

std::vector<ValueId> Firing::values(const Code& code, const List& items) const {
  std::vector<ValueId> all;
  for (const Term& item : items) all.push_back(value(code, item));
  return all;
}

Term Firing::known(const Code& code) {
  Term term = evaluator_.evaluate(code, frame_);
  if (term.is<Unknown>()) refuse("'", code.where, "' has no known value here");
  return term;
}

NodeId Firing::node(const Code& code) {
  const Term term = known(code);
  const NodeId found = node_of(graph_, term);
  if (!found) throw Fault(code.where, Misuse("a node, a value or a use", term, graph_).what());
  return found;
}

ValueId Firing::value(const Code& code, const Term& term) const {
  if (const auto* found = term.get<ValueId>()) return *found;
  if (const auto* made = term.get<NodeId>(); made != nullptr && graph_.result_count(*made) == 1)
    return graph_.result(*made);
  // A variable in a tensor's slot can bind a number, which is no fault of the rule.
  if (code.form == Code::Form::variable && !term.is<NodeId>() && !term.is<UseId>()) {
    refuse("'", code.where, "' is ", to_string(term, graph_.namer()), ", not a value");
  }
  throw Fault(code.where, Misuse("a value", term, graph_).what());
}

NodeId Firing::position(const Action& action) {
  const NodeId anchor = node(action.object);
  return action.after ? graph_.next(anchor) : anchor;
}

}  // namespace regraft::impl
