#include <algorithm>
#include <utility>

#include "api/access.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/source.hpp"
#include "syntax/tokens.hpp"

namespace regraft {
namespace impl {
namespace {

/// Whether the term, or any item in it, passes the test.
bool any_item(const Term& term, const auto& test) {
  const auto* items = term.get<List>();
  if (items == nullptr) return test(term);
  return std::ranges::any_of(*items, [&test](const Term& item) { return any_item(item, test); });
}

int depth(const Term& term) {
  const auto* word = term.get<Word>();
  const List* items = word != nullptr ? &word->parameters : term.get<List>();
  int deepest = 0;
  for (const Term& item : items != nullptr ? std::span(*items) : std::span<const Term>())
    deepest = std::max(deepest, depth(item));
  return deepest + 1;
}

/// Hosts see a use as its user.
Term without_uses(const Graph& graph, const Term& term) {
  if (const auto* use = term.get<UseId>()) return graph.user(*use);
  if (!term.is<List>()) return term;
  List items;
  for (const Term& item : term.as<List>()) items.push_back(without_uses(graph, item));
  return items;
}

template <class T>
const T& content(const Term& term, const regraft::Term& whole, std::string_view wanted) {
  if (!term.is<T>()) misuse("expected ", wanted, ", but got ", whole.text());
  return term.as<T>();
}

Term parse_text(std::string_view given) {
  Sources sources;
  try {
    return parse_term(sources.add("<term>", std::string(given)));
  } catch (const Fault& fault) {
    throw Error(sources.diagnose(fault));
  }
}

}  // namespace

regraft::Term Access::wrap(const GraphHandle& graph, const Term& term) {
  using Data = regraft::Term::Data;
  const bool attached = any_item(term, [](const Term& item) {
    return item.is<ValueId>() || item.is<NodeId>() || item.is<UseId>();
  });
  return regraft::Term(std::make_shared<const Data>(
      attached ? Data{without_uses(*graph, term), graph} : Data{term, nullptr}));
}

const Term& Access::unwrap(const regraft::Term& term, const Graph& graph) {
  const auto& [own, home] = *term.data_;
  if (home && home.get() != &graph) misuse("a value or a node of another graph cannot stand here");
  const auto is_erased = [&graph](const Term& item) {
    if (const auto* value = item.get<ValueId>()) return graph.erased(graph.definition(*value));
    return item.is<NodeId>() && graph.erased(item.as<NodeId>());
  };
  if (any_item(own, is_erased)) misuse("an erased node cannot stand here");
  return own;
}

}  // namespace impl

using impl::Access;

namespace {

Term literal(const impl::Term& term) { return Access::wrap(nullptr, term); }

std::string checked(std::string text) {
  if (!impl::is_utf8(text)) impl::misuse("a string must be UTF-8");
  return text;
}

}  // namespace

Term::Term() : Term(literal({})) {}
Term::Term(double number) : Term(literal(number)) {}
Term::Term(std::string text) : Term(literal(checked(std::move(text)))) {}
Term::Term(const Value& value)
    : Term(Access::wrap(Access::owner(value), impl::Term(impl::ValueId{Access::index(value)}))) {}
Term::Term(const Node& node)
    : Term(Access::wrap(Access::owner(node), impl::Term(impl::NodeId{Access::index(node)}))) {}

Term Term::flag(bool truth) { return literal(truth); }
Term Term::whole(std::int64_t number) { return literal(number); }

Term Term::whole(std::uint64_t number) {
  if (!std::in_range<std::int64_t>(number)) impl::misuse(number, " does not fit into an integer");
  return whole(static_cast<std::int64_t>(number));
}

Term Term::list(const std::vector<Term>& items) {
  impl::List all;
  impl::GraphHandle home;
  for (const Term& item : items) {
    const auto& [term, graph] = *item.data_;
    if (graph && home && graph != home) impl::misuse("a list cannot hold values of two graphs");
    if (impl::depth(term) >= impl::kDeepestNesting)
      impl::misuse("lists may nest at most ", impl::kDeepestNesting, " deep");
    if (graph) home = graph;
    all.push_back(term);
  }
  return Access::wrap(home, std::move(all));
}

Term Term::parse(std::string_view text) { return literal(impl::parse_text(text)); }

Term::Kind Term::kind() const {
  const impl::Term& term = data_->term;
  if (term.is<impl::Unknown>()) return Kind::unknown;
  if (term.is<bool>()) return Kind::boolean;
  if (term.is<std::int64_t>()) return Kind::integer;
  if (term.is<double>()) return Kind::real;
  if (term.is<std::string>()) return Kind::string;
  if (term.is<impl::List>()) return Kind::list;
  if (term.is<impl::Word>()) return Kind::word;
  if (term.is<impl::TensorType>()) return Kind::tensor_type;
  if (term.is<impl::Size>()) return Kind::size;
  if (term.is<impl::GraphName>()) return Kind::graph;
  if (term.is<impl::ValueId>()) return Kind::value;
  return term.is<impl::NodeId>() ? Kind::node : Kind::none;
}

bool Term::as_bool() const { return impl::content<bool>(data_->term, *this, "true or false"); }

std::int64_t Term::as_int() const {
  return impl::content<std::int64_t>(data_->term, *this, "an integer");
}

double Term::as_double() const {
  return kind() == Kind::integer ? static_cast<double>(as_int())
                                 : impl::content<double>(data_->term, *this, "a number");
}

std::string Term::as_string() const {
  return impl::content<std::string>(data_->term, *this, "a string");
}

Value Term::as_value() const {
  return Access::wrap(data_->graph, impl::content<impl::ValueId>(data_->term, *this, "a value"));
}

Node Term::as_node() const {
  if (kind() == Kind::value) return as_value().definition();
  return Access::wrap(data_->graph, impl::content<impl::NodeId>(data_->term, *this, "a node"));
}

std::string Term::name() const {
  if (const auto* type = data_->term.get<impl::TensorType>()) return type->dtype;
  if (const auto* graph = data_->term.get<impl::GraphName>()) return graph->name;
  return impl::content<impl::Word>(data_->term, *this, "a word, a tensor type or a graph").name;
}

std::vector<Term> Term::items() const {
  const auto* type = data_->term.get<impl::TensorType>();
  const auto* word = data_->term.get<impl::Word>();
  const impl::List& own = type != nullptr ? type->shape
                          : word != nullptr
                              ? word->parameters
                              : impl::content<impl::List>(data_->term, *this, "a list");
  std::vector<Term> all;
  all.reserve(own.size());
  for (const impl::Term& item : own) all.push_back(Access::wrap(data_->graph, item));
  return all;
}

std::string Term::text() const {
  return to_string(data_->term, data_->graph ? data_->graph->namer() : impl::ValueNamer());
}

bool Term::operator==(const Term& other) const {
  return data_->graph == other.data_->graph && data_->term == other.data_->term;
}

}  // namespace regraft
