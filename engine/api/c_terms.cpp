// The C interface: terms, values and nodes.
#include <utility>

#include "api/c_handles.hpp"

using regraft::Term;
using namespace regraft::impl::c;

static_assert(static_cast<int>(Term::Kind::node) == REGRAFT_NODE);

regraft_term::regraft_term(Term given) : term(std::move(given)) {
  using enum Term::Kind;
  if (term.kind() == list || term.kind() == word || term.kind() == tensor_type)
    items = term.items();
}

std::vector<Term> regraft::impl::c::terms_of(regraft_term* const* items, std::size_t count) {
  std::vector<regraft::Term> all;
  all.reserve(count);
  for (std::size_t i = 0; i < count; ++i)
    all.push_back(need((&need(items, "items"))[i], "item").term);
  return all;
}

namespace {

const Term& of(const regraft_term* term) { return need(term, "term").term; }

}  // namespace

regraft_term* regraft_term_bool(bool truth, regraft_error error) {
  return new_term(error, [=] { return truth; });
}

regraft_term* regraft_term_int(int64_t number, regraft_error error) {
  return new_term(error, [=] { return number; });
}

regraft_term* regraft_term_double(double number, regraft_error error) {
  return new_term(error, [=] { return number; });
}

regraft_term* regraft_term_string(const char* text, regraft_error error) {
  return new_term(error, [=] { return text_of(text, "text"); });
}

regraft_term* regraft_term_list(regraft_term* const* items, size_t count, regraft_error error) {
  return new_term(error, [=] { return Term::list(terms_of(items, count)); });
}

regraft_term* regraft_term_parse(const char* text, regraft_error error) {
  return new_term(error, [=] { return Term::parse(text_of(text, "text")); });
}

regraft_term* regraft_term_copy(const regraft_term* term, regraft_error error) {
  return new_term(error, [=] { return of(term); });
}

void regraft_term_free(regraft_term* term) { delete term; }

regraft_kind regraft_term_kind(const regraft_term* term) {
  return term != nullptr ? static_cast<regraft_kind>(term->term.kind()) : REGRAFT_NONE;
}

bool regraft_term_equal(const regraft_term* a, const regraft_term* b) {
  return a != nullptr && b != nullptr ? a->term == b->term
                                      : regraft_term_kind(a) == regraft_term_kind(b);
}

bool regraft_term_as_bool(const regraft_term* term, bool* truth, regraft_error error) {
  return succeeds(error, [=] { need(truth, "truth") = of(term).as_bool(); });
}

bool regraft_term_as_int(const regraft_term* term, int64_t* number, regraft_error error) {
  return succeeds(error, [=] { need(number, "number") = of(term).as_int(); });
}

bool regraft_term_as_double(const regraft_term* term, double* number, regraft_error error) {
  return succeeds(error, [=] { need(number, "number") = of(term).as_double(); });
}

char* regraft_term_as_string(const regraft_term* term, regraft_error error) {
  return new_string(error, [=] { return of(term).as_string(); });
}

char* regraft_term_text(const regraft_term* term, regraft_error error) {
  return new_string(error, [=] {
    return of(term).kind() == Term::Kind::node ? of(term).as_node().text() : of(term).text();
  });
}

char* regraft_term_name(const regraft_term* term, regraft_error error) {
  return new_string(error, [=] {
    switch (of(term).kind()) {
      case Term::Kind::node: return of(term).as_node().op();
      case Term::Kind::value: return of(term).as_value().name();
      default: return of(term).name();
    }
  });
}

size_t regraft_term_count(const regraft_term* term) {
  return term != nullptr ? term->items.size() : 0;
}

regraft_term* regraft_term_item(const regraft_term* term, size_t index, regraft_error error) {
  return new_term(error, [=] {
    if (index < need(term, "term").items.size()) return term->items[index];
    throw regraft::Error({"there is no item " + std::to_string(index) + " among " +
                          std::to_string(term->items.size())});
  });
}

regraft_term* regraft_value_type(const regraft_term* value, regraft_error error) {
  return new_term(error, [=] { return of(value).as_value().type(); });
}

regraft_term* regraft_value_definition(const regraft_term* value, regraft_error error) {
  return new_term(error, [=] { return of(value).as_value().definition(); });
}

regraft_term* regraft_value_users(const regraft_term* value, regraft_error error) {
  return new_term(error, [=] { return list_of(of(value).as_value().users()); });
}

regraft_term* regraft_node_arguments(const regraft_term* node, regraft_error error) {
  return new_term(error, [=] { return list_of(of(node).as_node().arguments()); });
}

regraft_term* regraft_node_results(const regraft_term* node, regraft_error error) {
  return new_term(error, [=] { return list_of(of(node).as_node().results()); });
}

regraft_term* regraft_node_tag(const regraft_term* node, const char* name, regraft_error error) {
  return new_term(error, [=] { return Term(of(node).as_node().tags()[text_of(name, "name")]); });
}
