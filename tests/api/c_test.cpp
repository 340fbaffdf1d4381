// What docs/examples/c_host, which is a test too, leaves out of the C interface.
#include <regraft/regraft.h>

#include <cstring>
#include <memory>

#include "api/hosting.hpp"

namespace {

template <class T>
auto owned(T* handle, void (*free)(T*)) {
  return std::unique_ptr<T, void (*)(T*)>(handle, free);
}
auto owned(regraft_term* term) { return owned(term, regraft_term_free); }

std::string taken(char* text) {
  return text != nullptr ? owned(text, regraft_string_free).get() : "NULL";
}

std::string taken(regraft_diagnostics*& error) {
  return regraft_diagnostics_text(
      owned(std::exchange(error, nullptr), regraft_diagnostics_free).get());
}

auto load(const char* rules, regraft_function function) {
  const auto loader = owned(regraft_loader_new(true, nullptr), regraft_loader_free);
  regraft_loader_add_set(loader.get(), "simplify", nullptr);
  regraft_loader_set_option(loader.get(), "fast_math", "true", nullptr);
  regraft_loader_add_text(loader.get(), "mine", rules, nullptr);
  regraft_loader_add_function(loader.get(), "f", 1, function, nullptr, nullptr);
  return owned(regraft_rules_load(loader.get(), nullptr), regraft_rules_free);
}

auto parse(const regraft_rules* rules) {
  const char* text =
      "regraft 1\ngraph g {\n%x = input : f32[2]\n%y = aten.sin(%x) : f32[2] {id=4.5}\nreturn "
      "%y\n}";
  return owned(regraft_graph_parse(rules, "g", text, std::strlen(text), nullptr),
               regraft_graph_free);
}

}  // namespace

TEST_CASE("C walks a graph whose rules and handle are gone") {
  const auto nodes = owned(regraft_graph_nodes(parse(load("", nullptr).get()).get(), nullptr));
  REQUIRE(regraft_term_count(nodes.get()) == 3);
  const auto node = owned(regraft_term_item(nodes.get(), 1, nullptr));
  CHECK(taken(regraft_term_name(node.get(), nullptr)) == "aten.sin");
  CHECK(taken(regraft_term_text(node.get(), nullptr)) == "%y = aten.sin(%x) : f32[2]");
  double id = 0;
  regraft_term_as_double(owned(regraft_node_tag(node.get(), "id", nullptr)).get(), &id, nullptr);
  CHECK(id == 4.5);
  const auto arguments = owned(regraft_node_arguments(node.get(), nullptr));
  const auto x = owned(regraft_term_item(arguments.get(), 0, nullptr));
  CHECK(regraft_term_kind(x.get()) == REGRAFT_VALUE);
  CHECK(taken(regraft_term_name(owned(regraft_value_type(x.get(), nullptr)).get(), nullptr)) ==
        "f32");
  const auto users = owned(regraft_value_users(x.get(), nullptr));
  CHECK(regraft_term_equal(owned(regraft_term_item(users.get(), 0, nullptr)).get(), node.get()));
}

TEST_CASE("no exception crosses the C interface") {
  const auto [function, message] = GENERATE(table<regraft_function, std::string>({
      {[](const regraft_term* const*, void*, regraft_error) -> regraft_term* { return nullptr; },
       "mine:1:27: error: 'f' failed: it gave NULL"},
      {[](const regraft_term* const*, void*, regraft_error) -> regraft_term* { throw 1; },
       "threw an exception"},
      {[](const regraft_term* const*, void*, regraft_error) -> regraft_term* {
         throw std::bad_alloc();
       },
       "no memory"},
  }));
  const auto rules = load("rule r: aten.sin(x) where f(x) => x", function);
  regraft_diagnostics* error = nullptr;
  CHECK(regraft_rewrite(rules.get(), parse(rules.get()).get(), nullptr, nullptr, nullptr, &error) ==
        nullptr);
  CHECK_FALSE(regraft_diagnostics_cancelled(error));
  CHECK_CONTAINS(taken(error), message);
}

TEST_CASE("C folds constants through its evaluator") {
  const auto rules =
      load("use constants", [](const regraft_term* const* x, void*, regraft_error e) {
        return regraft_term_copy(x[0], e);
      });
  const std::string text =
      "regraft 1\ngraph g {\n%x = input : f32[2]\n%c = constant [4.0, 9.0] : f32[2]\n"
      "%r = aten.sqrt(%c) : f32[2]\n%y = aten.mul.Tensor(%x, %r) : f32[2]\nreturn %y\n}";
  const auto graph = owned(regraft_graph_parse(rules.get(), "g", text.data(), text.size(), nullptr),
                           regraft_graph_free);
  const auto folded = [&](std::string answer) {
    const auto evaluator = [](const regraft_graph* call, void* data, regraft_error error) {
      CHECK_CONTAINS(taken(regraft_graph_text(call, error)), "aten.sqrt(");
      return regraft_term_parse(static_cast<std::string*>(data)->c_str(), error);
    };
    regraft_diagnostics* error = nullptr;
    const auto result = owned(regraft_rewrite_with_evaluator(rules.get(), graph.get(), nullptr,
                                                             nullptr, evaluator, &answer, &error),
                              regraft_graph_free);
    return result ? taken(regraft_graph_text(result.get(), nullptr)) : taken(error);
  };
  CHECK_CONTAINS(folded("[[2.0, 3.0]]"), "%r = constant [2.0, 3.0]");
  CHECK_CONTAINS(folded("[]"), "%r = aten.sqrt(%c)");
  CHECK_CONTAINS(folded("2"), "the evaluator failed: it gave no list");
  CHECK_CONTAINS(folded("[[2.0"), "the evaluator failed");
}

TEST_CASE("C's first failure stays, and NULL is no crash") {
  regraft_diagnostics* error = nullptr;
  CHECK(regraft_graph_read(nullptr, "a.graph", &error) == nullptr);
  CHECK(regraft_term_int(1, &error) == nullptr);
  CHECK(regraft_diagnostics_at(error, 1) == nullptr);
  CHECK_CONTAINS(taken(error), "'rules' is NULL");
  CHECK(regraft_term_list(nullptr, 2, &error) == nullptr);
  CHECK_CONTAINS(taken(error), "'items' is NULL");
  CHECK(regraft_term_as_string(owned(regraft_term_parse(R"("a\x00b")", nullptr)).get(), &error) ==
        nullptr);
  CHECK_CONTAINS(taken(error), "NUL");
  CHECK(regraft_builder_finish(nullptr, nullptr) == nullptr);
  CHECK(std::string(regraft_version()) == regraft::version());
}
