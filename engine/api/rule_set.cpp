#include "rewrite/rule_set.hpp"

#include <dlfcn.h>

#include <utility>

#include "api/access.hpp"
#include "rewrite/module_builder.hpp"
#include "rewrite/rewrite.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/graph_printer.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft {
namespace impl {
namespace {

/// Relative to the library's own file, so that an installation can be moved.
std::filesystem::path installed_folder() {
  static constexpr char kAnchor = 0;
  Dl_info library{};
  if (dladdr(&kAnchor, &library) == 0) return {};
  std::error_code unresolved;
  const auto folder =
      std::filesystem::weakly_canonical(library.dli_fname, unresolved).parent_path();
  return (folder / REGRAFT_WAY_TO_RULES).lexically_normal();
}

Function adapt(const std::string& name, const NativeFunction& given) {
  if (!is_name(name)) misuse("'", printable(name), "' cannot be the name of a function");
  if (!given.call) misuse("the function '", name, "' has no code");
  const auto native = [code = given.call](const Call& call) {
    // The graph may be a rehearsal's copy, which no module owns for long.
    const GraphHandle borrowed(GraphHandle(), &call.graph());
    std::vector<regraft::Term> arguments;
    for (const Term& argument : call.arguments())
      arguments.push_back(Access::wrap(borrowed, argument));
    Term result = Access::unwrap(code(arguments), call.graph());
    require_known_graphs(result, call.context().module);
    return result;
  };
  return {.arity = given.arity, .inspects = true, .native = native};
}

LoadRequest request_for(const RuleSources& sources) {
  LoadRequest request{.standard_folder = sources.standard_folder.empty() ? installed_folder()
                                                                         : sources.standard_folder,
                      .sets = sources.sets,
                      .options = sources.options,
                      .texts = sources.texts,
                      .standard_dialects = sources.standard_dialects};
  for (const auto& [name, function] : sources.functions)
    request.natives[name] = adapt(name, function);
  return request;
}

regraft::Graph last_graph(const Sources& sources, Where text, const RuleSet& rules) {
  const auto module = std::make_shared<const Module>(read_module(sources, text, rules.dialects));
  return Access::wrap(module, module->graphs.size() - 1);
}

/// Rules know operators by their addresses, so a graph of other dialects goes through its text.
Module copy_for(const RuleSet& rules, const Module& module) {
  if (module.dialects->extends(*rules.dialects)) return module.copy();
  Sources sources;
  return read_module(sources, sources.add("<graph>", print(module)), rules.dialects);
}

class Narrator {
 public:
  Narrator(const RuleSet& rules, std::shared_ptr<const Module> module)
      : rules_(rules), module_(std::move(module)) {}

  regraft::Firing tell(const Record& record) {
    const auto [known, is_new] = places_.try_emplace(record.rule);
    if (is_new) known->second = rules_.sources.diagnose({record.rule->where, ""});
    regraft::Firing firing{record.rule->name, known->second.file, known->second.line};
    for (const NodeId node : record.matched)
      firing.matched.push_back(wrap({record.root.graph, node}));
    const std::array lists{&firing.made, &firing.changed, &firing.moved, &firing.erased};
    for (const auto& [edit, place] : record.changes)
      lists.at(static_cast<std::size_t>(edit))->push_back(wrap(place));
    return firing;
  }

 private:
  regraft::Node wrap(Place place) const {
    return Access::wrap(GraphHandle(module_, place.graph), place.node);
  }

  const RuleSet& rules_;
  std::shared_ptr<const Module> module_;
  std::map<const Rule*, Diagnostic> places_;
};

}  // namespace
}  // namespace impl

const char* version() { return REGRAFT_VERSION; }

RuleSet::RuleSet(const RuleSources& sources) : rules_(load_rules(impl::request_for(sources))) {}

const std::vector<Diagnostic>& RuleSet::warnings() const { return rules_->warnings; }

Graph RuleSet::parse(std::string text, std::string name) const {
  impl::Sources sources;
  return impl::last_graph(sources, sources.add(std::move(name), std::move(text)), *rules_);
}

Graph RuleSet::read(const std::filesystem::path& path) const {
  impl::Sources sources;
  return impl::last_graph(sources, sources.read(path), *rules_);
}

Rewritten RuleSet::rewrite(const Graph& graph, const RewriteOptions& options) const {
  using impl::Access;
  const impl::Module& given = Access::module(graph);
  const auto module = std::make_shared<impl::Module>(impl::copy_for(*rules_, given));
  impl::Narrator narrator(*rules_, module);
  impl::RewriteSettings settings;
  if (options.on_firing) {
    settings.on_firing = [&](const impl::Record& done) { options.on_firing(narrator.tell(done)); };
  }
  if (options.cancelled) {
    settings.poll = [&options] {
      if (options.cancelled()) throw Cancelled();
    };
  }
  if (options.evaluator) {
    settings.oracle.evaluate = [&options](const impl::Module& call) {
      impl::List outputs;
      for (const Term& output :
           options.evaluator(Access::wrap(std::make_shared<impl::Module>(call.copy()), 0)))
        outputs.push_back(Access::unwrap(output, call.graphs[0]));
      return outputs;
    };
  }
  impl::Report report = impl::rewrite(*module, *rules_, settings);
  report.skipped.insert(report.skipped.end(), report.refusals.begin(), report.refusals.end());
  const auto same = [&](const impl::Graph& each) { return each.header().name == graph.name(); };
  const auto number =
      static_cast<std::size_t>(std::ranges::find_if(module->graphs, same) - module->graphs.begin());
  return {Access::wrap(module, number), std::move(report.fired), std::move(report.skipped)};
}

}  // namespace regraft
