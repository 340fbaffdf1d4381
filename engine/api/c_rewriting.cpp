// The C interface: rules, graphs, building and rewriting.
#include <array>
#include <memory>
#include <utility>

#include "api/c_handles.hpp"

using namespace regraft::impl::c;
using regraft::Error;
using regraft::Term;

struct regraft_loader {
  regraft::RuleSources sources;
};

struct regraft_rules {
  regraft::RuleSet rules;
  regraft_diagnostics warnings{rules.warnings()};
};

struct regraft_graph {
  regraft::Graph graph;
  regraft_diagnostics notes{{}, false};
};

struct regraft_builder {
  regraft::Builder builder;
  regraft::Tags tags = {};
};

struct regraft_firing {
  const regraft::Firing& firing;
};

namespace {

/// Calls a function of the host's that gives a new term.
std::unique_ptr<regraft_term> ask_host(const auto& function, const auto* question, void* data) {
  regraft_diagnostics* failure = nullptr;
  std::unique_ptr<regraft_term> answer(function(question, data, &failure));
  const std::unique_ptr<regraft_diagnostics, void (*)(regraft_diagnostics*)> owned(
      failure, regraft_diagnostics_free);
  if (failure != nullptr) throw Error(failure->all);
  if (!answer) throw Error({"it gave NULL"});
  return answer;
}

Term call_host(regraft_function function, void* data, std::span<const Term> given) {
  const std::vector<regraft_term> arguments(given.begin(), given.end());
  std::vector<const regraft_term*> pointers;
  pointers.reserve(arguments.size());
  for (const regraft_term& argument : arguments) pointers.push_back(&argument);
  return ask_host(function, pointers.data(), data)->term;
}

std::vector<Term> evaluate(regraft_evaluator evaluator, void* data,
                           const regraft::Graph& call) try {
  const regraft_graph handle{call};
  const auto outputs = ask_host(evaluator, &handle, data);
  if (regraft_term_kind(outputs.get()) != REGRAFT_LIST) throw Error({"it gave no list"});
  return outputs->items;
} catch (const Error& error) {
  std::vector<regraft::Diagnostic> all = error.diagnostics();
  for (regraft::Diagnostic& each : all) each.message.insert(0, "the evaluator failed: ");
  throw Error(std::move(all));
}

regraft::RuleSources& sources_of(regraft_loader* loader) { return need(loader, "loader").sources; }

}  // namespace

regraft_loader* regraft_loader_new(bool standard_dialects, regraft_error error) {
  return guarded(error,
                 [=] { return new regraft_loader{{.standard_dialects = standard_dialects}}; });
}

bool regraft_loader_add_set(regraft_loader* loader, const char* set, regraft_error error) {
  return succeeds(error, [=] { sources_of(loader).sets.push_back(text_of(set, "set")); });
}

bool regraft_loader_add_text(regraft_loader* loader, const char* name, const char* text,
                             regraft_error error) {
  return succeeds(error, [=] {
    if (!sources_of(loader).texts.emplace(text_of(name, "name"), text_of(text, "text")).second)
      throw Error({std::string("there is already a text named '") + name + "'"});
    loader->sources.sets.emplace_back(name);
  });
}

bool regraft_loader_set_option(regraft_loader* loader, const char* name, const char* value,
                               regraft_error error) {
  return succeeds(error, [=] {
    sources_of(loader).options.insert_or_assign(text_of(name, "name"), text_of(value, "value"));
  });
}

bool regraft_loader_set_standard_folder(regraft_loader* loader, const char* path,
                                        regraft_error error) {
  return succeeds(error, [=] { sources_of(loader).standard_folder = text_of(path, "path"); });
}

bool regraft_loader_add_function(regraft_loader* loader, const char* name, size_t arity,
                                 regraft_function function, void* data, regraft_error error) {
  return succeeds(error, [=] {
    sources_of(loader).functions.insert_or_assign(
        text_of(name, "name"),
        regraft::NativeFunction{arity,
                                std::bind_front(call_host, &need(function, "function"), data)});
  });
}

void regraft_loader_free(regraft_loader* loader) { delete loader; }

regraft_rules* regraft_rules_load(const regraft_loader* loader, regraft_error error) {
  return guarded(
      error, [=] { return new regraft_rules{regraft::RuleSet(need(loader, "loader").sources)}; });
}

const regraft_diagnostics* regraft_rules_warnings(const regraft_rules* rules) {
  return rules != nullptr ? &rules->warnings : nullptr;
}

void regraft_rules_free(regraft_rules* rules) { delete rules; }

regraft_graph* regraft_graph_parse(const regraft_rules* rules, const char* name, const char* text,
                                   size_t length, regraft_error error) {
  return guarded(error, [=] {
    return new regraft_graph{
        need(rules, "rules").rules.parse({&need(text, "text"), length}, text_of(name, "name"))};
  });
}

regraft_graph* regraft_graph_read(const regraft_rules* rules, const char* path,
                                  regraft_error error) {
  return guarded(error, [=] {
    return new regraft_graph{need(rules, "rules").rules.read(text_of(path, "path"))};
  });
}

regraft_graph* regraft_graph_find(const regraft_graph* graph, const char* name,
                                  regraft_error error) {
  return guarded(error, [=] {
    const std::string wanted = text_of(name, "name");
    for (const regraft::Graph& other : need(graph, "graph").graph.file()) {
      if (other.name() == wanted) return new regraft_graph{other};
    }
    throw Error({"there is no graph '" + wanted + "'"});
  });
}

char* regraft_graph_text(const regraft_graph* graph, regraft_error error) {
  return new_string(error, [=] { return need(graph, "graph").graph.text(); });
}

regraft_term* regraft_graph_nodes(const regraft_graph* graph, regraft_error error) {
  return new_term(error, [=] { return list_of(need(graph, "graph").graph.nodes()); });
}

const regraft_diagnostics* regraft_graph_notes(const regraft_graph* graph) {
  return graph != nullptr ? &graph->notes : nullptr;
}

void regraft_graph_free(regraft_graph* graph) { delete graph; }

regraft_builder* regraft_builder_new(const regraft_rules* rules, const char* graph_name,
                                     regraft_error error) {
  return guarded(error, [=] {
    return new regraft_builder{
        regraft::Builder(need(rules, "rules").rules, text_of(graph_name, "graph_name"))};
  });
}

bool regraft_builder_set_tag(regraft_builder* builder, const char* name, const regraft_term* value,
                             regraft_error error) {
  return succeeds(error, [=] {
    regraft::Tags& tags = need(builder, "builder").tags;
    tags.erase(text_of(name, "name"));
    if (regraft_term_kind(value) != REGRAFT_NONE) tags.emplace(name, value->term);
  });
}

regraft_term* regraft_builder_add(regraft_builder* builder, const char* op,
                                  regraft_term* const* arguments, size_t count,
                                  const regraft_term* types, const char* name,
                                  regraft_error error) {
  return new_term(error, [=] {
    regraft::NodeOptions options{.name = name != nullptr ? name : "",
                                 .tags = need(builder, "builder").tags};
    if (types != nullptr)
      options.types =
          regraft_term_kind(types) == REGRAFT_LIST ? types->items : std::vector{types->term};
    const regraft::Node node =
        builder->builder.add(text_of(op, "op"), terms_of(arguments, count), options);
    return node.results().size() == 1 ? Term(node.results()[0]) : Term(node);
  });
}

bool regraft_builder_next_graph(regraft_builder* builder, const char* name, regraft_error error) {
  return succeeds(error,
                  [=] { need(builder, "builder").builder.next_graph(text_of(name, "name")); });
}

regraft_graph* regraft_builder_finish(regraft_builder* builder, regraft_error error) {
  return guarded(error,
                 [=] { return new regraft_graph{need(builder, "builder").builder.finish()}; });
}

void regraft_builder_free(regraft_builder* builder) { delete builder; }

const char* regraft_firing_rule(const regraft_firing* firing) {
  return firing != nullptr ? firing->firing.rule.c_str() : "";
}

const char* regraft_firing_file(const regraft_firing* firing) {
  return firing != nullptr ? firing->firing.file.c_str() : "";
}

size_t regraft_firing_line(const regraft_firing* firing) {
  return firing != nullptr ? firing->firing.line : 0;
}

regraft_term* regraft_firing_nodes(const regraft_firing* firing, regraft_part part,
                                   regraft_error error) {
  return new_term(error, [=] {
    const regraft::Firing& own = need(firing, "firing").firing;
    const std::array lists{&own.matched, &own.made, &own.changed, &own.moved, &own.erased};
    if (static_cast<std::size_t>(part) >= lists.size()) throw Error({"there is no such part"});
    return list_of(*lists.at(part));
  });
}

regraft_graph* regraft_rewrite(const regraft_rules* rules, const regraft_graph* graph,
                               regraft_observer on_firing, regraft_canceller cancelled, void* data,
                               regraft_error error) {
  return regraft_rewrite_with_evaluator(rules, graph, on_firing, cancelled, nullptr, data, error);
}

regraft_graph* regraft_rewrite_with_evaluator(
    const regraft_rules* rules, const regraft_graph* graph, regraft_observer on_firing,
    regraft_canceller cancelled, regraft_evaluator evaluator, void* data, regraft_error error) {
  return guarded(error, [=] {
    regraft::RewriteOptions options;
    if (evaluator != nullptr) options.evaluator = std::bind_front(evaluate, evaluator, data);
    if (cancelled != nullptr) options.cancelled = std::bind_front(cancelled, data);
    if (on_firing != nullptr) {
      options.on_firing = [=](const regraft::Firing& firing) {
        const regraft_firing handle{firing};
        on_firing(&handle, data);
      };
    }
    regraft::Rewritten result =
        need(rules, "rules").rules.rewrite(need(graph, "graph").graph, options);
    return new regraft_graph{result.graph, regraft_diagnostics(std::move(result.notes))};
  });
}
