/* Builds a circuit, simplifies it, and then shows how failures come back.
 *
 *   cc main.c $(pkg-config --cflags --libs regraft) */
#include <inttypes.h>
#include <regraft/regraft.h>
#include <stdio.h>

static const char* const kRules =
    "type bus<N>\n"
    "op hw.invert(bus x) -> Any is pure gives type(x)\n"
    "op hw.rotate(bus x, int by) -> Any is pure gives type(x)\n"
    "rule drop_inverts: hw.invert(hw.invert(x)) => x\n"
    "rule drop_full_turn: hw.rotate(x, by) where is_full_turn(type(x), by) => x\n";

/* A function that rules call. */
static regraft_term* is_full_turn(const regraft_term* const* arguments, void* data,
                                  regraft_error error) {
  (void)data;
  int64_t width = 0, by = 0;
  regraft_term* parameter = regraft_term_item(arguments[0], 0, error);
  regraft_term_as_int(parameter, &width, error);
  regraft_term_as_int(arguments[1], &by, error);
  regraft_term_free(parameter);
  return regraft_term_bool(width > 0 && by % width == 0, error);
}

static regraft_rules* load(const char* text, regraft_error error) {
  regraft_loader* loader = regraft_loader_new(false, error);
  regraft_loader_add_text(loader, "hw.rules", text, error);
  regraft_loader_add_function(loader, "is_full_turn", 2, is_full_turn, NULL, error);
  regraft_rules* rules = regraft_rules_load(loader, error);
  regraft_loader_free(loader);
  return rules;
}

/* Replaces *x by op(*x), or by op(*x, extra). After a failure, all the later calls do nothing. */
static void apply(regraft_builder* builder, int64_t gate, const char* op, regraft_term** x,
                  regraft_term* extra, regraft_error error) {
  regraft_term* id = regraft_term_int(gate, error);
  regraft_term* arguments[] = {*x, extra};
  regraft_builder_set_tag(builder, "gate", id, error);
  *x = regraft_builder_add(builder, op, arguments, extra ? 2 : 1, NULL, NULL, error);
  regraft_term_free(arguments[0]);
  regraft_term_free(id);
}

static regraft_graph* build(const regraft_rules* rules, const char* bus, regraft_error error) {
  regraft_builder* builder = regraft_builder_new(rules, "circuit", error);
  regraft_term* type = regraft_term_parse(bus, error);
  regraft_term* sixteen = regraft_term_int(16, error);
  regraft_term* x = regraft_builder_add(builder, "input", NULL, 0, type, "x", error);
  apply(builder, 1, "hw.invert", &x, NULL, error);
  apply(builder, 2, "hw.rotate", &x, sixteen, error);
  apply(builder, 3, "hw.invert", &x, NULL, error);
  regraft_term* outputs = regraft_term_list(&x, 1, error);
  regraft_builder_set_tag(builder, "gate", NULL, error);
  regraft_term_free(regraft_builder_add(builder, "return", &outputs, 1, NULL, NULL, error));
  regraft_graph* graph = regraft_builder_finish(builder, error);
  regraft_term_free(outputs);
  regraft_term_free(x);
  regraft_term_free(sixteen);
  regraft_term_free(type);
  regraft_builder_free(builder);
  return graph;
}

static void tell(const regraft_firing* firing, void* data) {
  (void)data;
  int64_t gate = 0;
  regraft_term* matched = regraft_firing_nodes(firing, REGRAFT_MATCHED, NULL);
  regraft_term* root = regraft_term_item(matched, 0, NULL);
  regraft_term* id = regraft_node_tag(root, "gate", NULL);
  if (regraft_term_as_int(id, &gate, NULL)) {
    printf("%s:%zu: %s fired at gate %" PRId64 "\n", regraft_firing_file(firing),
           regraft_firing_line(firing), regraft_firing_rule(firing), gate);
  }
  regraft_term_free(id);
  regraft_term_free(root);
  regraft_term_free(matched);
}

static bool is_set(void* flag) { return *(const bool*)flag; }

static bool simplify(const char* rules_text, const char* bus, bool cancel) {
  regraft_diagnostics* error = NULL;
  regraft_rules* rules = load(rules_text, &error);
  regraft_graph* before = build(rules, bus, &error);
  regraft_graph* after = regraft_rewrite(rules, before, tell, is_set, &cancel, &error);
  char* text = regraft_graph_text(after, &error);
  const bool worked = error == NULL;
  if (worked) fputs(text, stdout);
  for (size_t i = 0; i < regraft_diagnostics_count(error); ++i) {
    const regraft_diagnostic* found = regraft_diagnostics_at(error, i);
    printf("%s at line %zu: %s\n", regraft_diagnostics_cancelled(error) ? "stopped" : "failed",
           found->line, found->message);
  }
  regraft_diagnostics_free(error);
  regraft_string_free(text);
  regraft_graph_free(after);
  regraft_graph_free(before);
  regraft_rules_free(rules);
  return worked;
}

int main(void) {
  if (regraft_interface_version() < REGRAFT_INTERFACE_VERSION) return 1;
  if (!simplify(kRules, "bus<8>", false)) return 1;
  /* Each of these must fail: in loading, parsing, building, a function, and by cancelling. */
  return simplify("rule broken: hw.invert(x) => x", "bus<8>", false) ||
         simplify(kRules, "bus<", false) || simplify(kRules, "int", false) ||
         simplify(kRules, "bus<\"wide\">", false) || simplify(kRules, "bus<8>", true);
}
