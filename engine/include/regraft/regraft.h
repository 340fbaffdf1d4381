/* The engine's C interface. docs/embedding.md is its manual.
 *
 * Ownership: a returned pointer that is not const is yours, and has a _free function, which takes
 * NULL too. A const one lives as long as what it came from. No function takes over or keeps an
 * argument, and handles may be freed in any order.
 *
 * Failure: a function that takes `error` gives NULL or false when it fails, and then stores
 * diagnostics there, which you free. `error` may be NULL. If it already holds diagnostics, the call
 * fails at once and leaves them, so one check can follow several calls. No exception gets out.
 *
 * Threads: all handles but loaders and builders are immutable, and may be shared. */
#ifndef REGRAFT_REGRAFT_H
#define REGRAFT_REGRAFT_H

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* It grows when functions are added. None is ever changed or removed. */
#define REGRAFT_INTERFACE_VERSION 2

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

typedef struct regraft_builder regraft_builder;
typedef struct regraft_diagnostics regraft_diagnostics;
typedef struct regraft_firing regraft_firing;
typedef struct regraft_graph regraft_graph;
typedef struct regraft_loader regraft_loader;
typedef struct regraft_rules regraft_rules;
/* A literal, a type, a value, a node, or a list of these. */
typedef struct regraft_term regraft_term;
typedef regraft_diagnostics** regraft_error;

/* Of the library that is running. The first is "MAJOR.MINOR.PATCH". */
const char* regraft_version(void);
int regraft_interface_version(void);

void regraft_string_free(char* text);

/* Diagnostics */

typedef enum { REGRAFT_ERROR, REGRAFT_WARNING, REGRAFT_NOTE } regraft_severity;

/* No string is NULL. Lines and columns count from 1, and are 0 where there is no place. */
typedef struct {
  regraft_severity severity;
  const char *message, *hint, *file, *line_text;
  size_t line, column, length;
} regraft_diagnostic;

size_t regraft_diagnostics_count(const regraft_diagnostics* all);
/* NULL past the end. */
const regraft_diagnostic* regraft_diagnostics_at(const regraft_diagnostics* all, size_t index);
/* As the command prints them. */
const char* regraft_diagnostics_text(const regraft_diagnostics* all);
/* Whether they tell of a rewrite that the host cancelled. */
bool regraft_diagnostics_cancelled(const regraft_diagnostics* all);
void regraft_diagnostics_free(regraft_diagnostics* all);

/* Terms */

typedef enum {
  REGRAFT_NONE,
  REGRAFT_UNKNOWN,
  REGRAFT_BOOLEAN,
  REGRAFT_INTEGER,
  REGRAFT_REAL,
  REGRAFT_STRING,
  REGRAFT_LIST,
  REGRAFT_WORD,
  REGRAFT_TENSOR_TYPE,
  REGRAFT_SIZE,
  REGRAFT_GRAPH,
  REGRAFT_VALUE,
  REGRAFT_NODE
} regraft_kind;

regraft_term* regraft_term_bool(bool truth, regraft_error error);
regraft_term* regraft_term_int(int64_t number, regraft_error error);
regraft_term* regraft_term_double(double number, regraft_error error);
regraft_term* regraft_term_string(const char* text, regraft_error error);
regraft_term* regraft_term_list(regraft_term* const* items, size_t count, regraft_error error);
/* As graph files spell it: "ptr<i32>", "none", "[1, 2]", or "?" for the unknown. */
regraft_term* regraft_term_parse(const char* text, regraft_error error);
regraft_term* regraft_term_copy(const regraft_term* term, regraft_error error);
void regraft_term_free(regraft_term* term);

/* NULL counts as none. */
regraft_kind regraft_term_kind(const regraft_term* term);
bool regraft_term_equal(const regraft_term* a, const regraft_term* b);
bool regraft_term_as_bool(const regraft_term* term, bool* truth, regraft_error error);
bool regraft_term_as_int(const regraft_term* term, int64_t* number, regraft_error error);
bool regraft_term_as_double(const regraft_term* term, double* number, regraft_error error);
char* regraft_term_as_string(const regraft_term* term, regraft_error error);
/* As graph files spell it. For a node, that is its line. */
char* regraft_term_text(const regraft_term* term, regraft_error error);
/* Of a value, a word or a graph; a node's operator; or a tensor type's element type. */
char* regraft_term_name(const regraft_term* term, regraft_error error);
/* The items of a list, the parameters of a word, or the shape of a tensor type. Else there are 0.
 */
size_t regraft_term_count(const regraft_term* term);
regraft_term* regraft_term_item(const regraft_term* term, size_t index, regraft_error error);

regraft_term* regraft_value_type(const regraft_term* value, regraft_error error);
regraft_term* regraft_value_definition(const regraft_term* value, regraft_error error);
regraft_term* regraft_value_users(const regraft_term* value, regraft_error error);
/* For these a value stands for its definition. A tag that is not set is none. */
regraft_term* regraft_node_arguments(const regraft_term* node, regraft_error error);
regraft_term* regraft_node_results(const regraft_term* node, regraft_error error);
regraft_term* regraft_node_tag(const regraft_term* node, const char* name, regraft_error error);

/* Rules */

/* Gives a new term, which regraft frees, or NULL to fail, maybe with an error. The arguments, and
 * the values and nodes that are reached through them, are valid until it returns. */
typedef regraft_term* (*regraft_function)(const regraft_term* const* arguments, void* data,
                                          regraft_error error);

/* The standard sets need the standard dialects. */
regraft_loader* regraft_loader_new(bool standard_dialects, regraft_error error);
/* The name of a standard set, or the path of a rule or dialect file. */
bool regraft_loader_add_set(regraft_loader* loader, const char* set, regraft_error error);
/* The same for a file that is not on disk. */
bool regraft_loader_add_text(regraft_loader* loader, const char* name, const char* text,
                             regraft_error error);
bool regraft_loader_set_option(regraft_loader* loader, const char* name, const char* value,
                               regraft_error error);
bool regraft_loader_set_standard_folder(regraft_loader* loader, const char* path,
                                        regraft_error error);
/* `data` must outlive the rules, and the builders that are made from them. */
bool regraft_loader_add_function(regraft_loader* loader, const char* name, size_t arity,
                                 regraft_function function, void* data, regraft_error error);
void regraft_loader_free(regraft_loader* loader);

regraft_rules* regraft_rules_load(const regraft_loader* loader, regraft_error error);
const regraft_diagnostics* regraft_rules_warnings(const regraft_rules* rules);
void regraft_rules_free(regraft_rules* rules);

/* Graphs */

/* These give the last graph of a file. `name` stands for the file in diagnostics. */
regraft_graph* regraft_graph_parse(const regraft_rules* rules, const char* name, const char* text,
                                   size_t length, regraft_error error);
regraft_graph* regraft_graph_read(const regraft_rules* rules, const char* path,
                                  regraft_error error);
/* Another graph of its file. */
regraft_graph* regraft_graph_find(const regraft_graph* graph, const char* name,
                                  regraft_error error);
/* The whole file, in canonical form. */
char* regraft_graph_text(const regraft_graph* graph, regraft_error error);
/* A list, in execution order. */
regraft_term* regraft_graph_nodes(const regraft_graph* graph, regraft_error error);
/* Those of the rewrite that gave the graph. */
const regraft_diagnostics* regraft_graph_notes(const regraft_graph* graph);
void regraft_graph_free(regraft_graph* graph);

regraft_builder* regraft_builder_new(const regraft_rules* rules, const char* graph_name,
                                     regraft_error error);
/* Sets a tag on the nodes that are added from now on. None or NULL removes it. */
bool regraft_builder_set_tag(regraft_builder* builder, const char* name, const regraft_term* value,
                             regraft_error error);
/* Gives the node's result if it has exactly one, and else the node. `op` may also be "input", or
 * "return" with a list. `types` is a type or a list of types, or NULL to infer them. `name` may be
 * NULL. */
regraft_term* regraft_builder_add(regraft_builder* builder, const char* op,
                                  regraft_term* const* arguments, size_t count,
                                  const regraft_term* types, const char* name, regraft_error error);
/* Starts another graph, whose nodes may name the earlier ones. */
bool regraft_builder_next_graph(regraft_builder* builder, const char* name, regraft_error error);
/* Verifies the graph. The builder must still be freed. */
regraft_graph* regraft_builder_finish(regraft_builder* builder, regraft_error error);
void regraft_builder_free(regraft_builder* builder);

/* Rewriting */

typedef enum {
  REGRAFT_MATCHED,
  REGRAFT_MADE,
  REGRAFT_CHANGED,
  REGRAFT_MOVED,
  REGRAFT_ERASED
} regraft_part;

/* A firing is valid until the observer returns. */
typedef void (*regraft_observer)(const regraft_firing* firing, void* data);
/* Asked before each attempt at a match. */
typedef bool (*regraft_canceller)(void* data);
/* Runs a graph of constants and one call, for rules that ask for the `elements` of its results.
 * Gives a new list, which regraft frees, of a flat list of numbers for each output. It is empty if
 * the host cannot run the call. NULL fails, maybe with an error. */
typedef regraft_term* (*regraft_evaluator)(const regraft_graph* call, void* data,
                                           regraft_error error);

const char* regraft_firing_rule(const regraft_firing* firing);
const char* regraft_firing_file(const regraft_firing* firing);
size_t regraft_firing_line(const regraft_firing* firing);
/* A list. The root is the first that matched. */
regraft_term* regraft_firing_nodes(const regraft_firing* firing, regraft_part part,
                                   regraft_error error);

/* Gives a rewritten copy. Either callback may be NULL, and both get `data`. */
regraft_graph* regraft_rewrite(const regraft_rules* rules, const regraft_graph* graph,
                               regraft_observer on_firing, regraft_canceller cancelled, void* data,
                               regraft_error error);
/* The same with a third such callback, through which rules fold constants. */
regraft_graph* regraft_rewrite_with_evaluator(
    const regraft_rules* rules, const regraft_graph* graph, regraft_observer on_firing,
    regraft_canceller cancelled, regraft_evaluator evaluator, void* data, regraft_error error);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop
/* NOLINTEND(modernize-use-using, performance-enum-size) */

#endif
