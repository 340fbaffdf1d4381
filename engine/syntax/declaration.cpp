#include "syntax/declaration.hpp"

#include <algorithm>
#include <utility>

#include "ir/kinds.hpp"
#include "ir/text.hpp"
#include "syntax/suggestions.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kMostParameters = 1000;

/// Accepts PyTorch's spellings, so that a schema can be pasted in.
void check_kind(const Dialects& dialects, Kind& kind, Where where) {
  std::string& name = kind.base.name;
  if (name == "SymInt") name = "int";
  if (name == "SymFloat") name = "float";
  if (name == "SymBool") name = "bool";
  if (name == "ScalarType") name = "Type";
  if (!dialects.has_kind(name)) {
    throw Fault(where, concat("unknown kind '", name, "'"), suggest(name, dialects.kind_names()));
  }
  if (kind.base.parameters.empty()) return;
  if (const auto fault = type_fault(kind.base, dialects)) throw Fault(where, *fault);
}

void check_parameter(const Dialects& dialects, Parameter& parameter, Where where) {
  check_kind(dialects, parameter.kind, where);
  if (!parameter.fallback) return;
  parameter.fallback = normalized(parameter.kind, *parameter.fallback);
  if (!fits(parameter.kind, *parameter.fallback, Graph({}), dialects)) {
    throw Fault(where, concat("the default ", to_string(*parameter.fallback), " does not fit ",
                              to_string(parameter.kind)));
  }
}

}  // namespace

void check_traits(const Operator& op, Where where) {
  if (op.traits.pure && !op.traits.effects.empty()) {
    throw Fault(where, concat(op.name, " cannot be pure and have an effect"));
  }
  if (op.traits.commutative && op.parameters.size() < 2) {
    throw Fault(where, concat(op.name, " needs two arguments to be commutative"));
  }
  if (op.traits.captures && (op.parameters.empty() || !op.parameters.back().kind.list))
    throw Fault(where, concat(op.name, " captures, so its last argument must be a list"));
  if (op.traits.view && (op.results.empty() || op.results[0].alias.empty())) {
    throw Fault(where, concat(op.name, " is a view, so its signature must say of what"),
                "label both, as in (Tensor(a) x) -> Tensor(a)");
  }
}

const Operator& declare(Dialects& dialects, OperatorSyntax syntax) {
  Operator& op = syntax.op;
  if (op.parameters.size() > kMostParameters) {
    throw Fault(syntax.where, concat("an operator takes at most ", kMostParameters, " arguments"));
  }
  auto place = syntax.places.begin();
  for (Parameter& parameter : op.parameters) {
    if (std::ranges::count(op.parameters, parameter.name, &Parameter::name) > 1) {
      throw Fault(*place, concat("two arguments are named '", parameter.name, "'"));
    }
    check_parameter(dialects, parameter, *place++);
  }
  for (Kind& result : op.results) check_kind(dialects, result, *place++);
  check_traits(op, syntax.where);

  const Operator* earlier = dialects.find_operator(op.name);
  if (earlier == nullptr) return dialects.declare(std::move(op));
  if (earlier->parameters != op.parameters || earlier->results != op.results ||
      (op.traits != Traits() && op.traits != earlier->traits)) {
    throw Fault(syntax.where, concat(op.name, " is already declared differently"),
                "the earlier declaration is " + to_string(*earlier));
  }
  return *earlier;
}

void declare(Dialects& dialects, const WordsSyntax& syntax) {
  for (WordDeclaration word : syntax.words) {
    const WordDeclaration* earlier = dialects.find_word(word.name);
    if (earlier == nullptr) {
      dialects.declare(std::move(word));
      continue;
    }
    word.standard = earlier->standard;
    if (word != *earlier) {
      throw Fault(syntax.where, concat("'", word.name, "' is already declared differently"),
                  "the earlier declaration is " + to_string(*earlier));
    }
  }
}

Fault unknown_operator(const Dialects& dialects, Where name) {
  return {name, concat("unknown operator '", name, "'"), suggest_operator(dialects, name)};
}

}  // namespace regraft::impl
