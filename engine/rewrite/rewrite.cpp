#include "rewrite/rewrite.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <utility>

#include "ir/text.hpp"
#include "ir/verifier.hpp"

namespace regraft {
namespace {

bool applies(const Pass& pass, const Graph& graph) {
  return graph.header().stage.value_or(pass.stage()) == pass.stage();
}

/// Calls `visit` with each parameter's node and name.
void for_each_parameter(const Graph& graph, const auto& visit) {
  for (const NodeId node : graph.nodes()) {
    if (graph.op(node).role == Role::param) visit(node, graph.argument(node, 0).as<std::string>());
  }
}

/// The parameters of all the module's graphs, alone.
Graph parameters_of(const Module& module) {
  Graph layout({.name = "layout", .stage = Stage::layout});
  for (const Graph& graph : module.graphs) {
    for_each_parameter(graph, [&](NodeId node, const std::string& name) {
      if (layout.find_value(name)) return;
      const NodeId copy = layout.insert(graph.op(node), graph.arguments(node),
                                        List{graph.type(graph.result(node))});
      layout.set_tags(copy, graph.tags(node));
      layout.set_name(layout.result(copy), name);
    });
  }
  return layout;
}

void copy_tags(const Graph& layout, Module& module) {
  std::map<std::string, Tags> tags;
  for_each_parameter(layout,
                     [&](NodeId node, const std::string& name) { tags[name] = layout.tags(node); });
  for (Graph& graph : module.graphs) {
    for_each_parameter(graph, [&](NodeId node, const std::string& name) {
      if (const auto found = tags.find(name); found != tags.end())
        graph.set_tags(node, found->second);
    });
  }
}

class Rewriter {
 public:
  Rewriter(Module& module, const RuleSet& rules, const RewriteSettings& settings)
      : module_(module), rules_(rules), settings_(settings) {}

  Report run() && {
    const auto is_layout = [](const Pass& pass) { return pass.stage() == Stage::layout; };
    if (settings_.layout != nullptr) {
      copy_tags(*settings_.layout, module_);
    } else if (std::ranges::any_of(rules_.passes, is_layout)) {
      Graph layout = parameters_of(module_);
      run_passes(layout, is_layout);
      copy_tags(layout, module_);
    }
    for (Graph& graph : module_.graphs) {
      run_passes(graph, [&](const Pass& pass) { return !is_layout(pass) && applies(pass, graph); });
      if (const auto fault = verify_gradients(graph)) {
        throw Error(
            {.message =
                 concat("after rewriting graph '", graph.header().name, "', ", fault->message),
             .hint = "a rule that retypes a parameter needs another that converts its gradient"});
      }
    }
    return report();
  }

 private:
  void run_passes(Graph& graph, const auto& selected) {
    Workspace workspace(graph, module_, rules_.type_rules, settings_.oracle);
    Firing firing(workspace, [&](const Rule& rule, NodeId node, std::string_view why) {
      const std::string message = concat("rule '", rule.name, "' matched ", describe(graph, node),
                                         " but was refused: ", why);
      if (rule.required) throw Fault(rule.where, message);
      first_refusals_.try_emplace(&rule, message);
    });
    for (const Pass& pass : rules_.passes) {
      if (selected(pass)) pass.run(graph, firing, [this](const Rule& rule) { ++fired_[&rule]; });
    }
  }

  Report report() const {
    Report report;
    for (const auto& [rule, count] : fired_) report.fired[rule->name] += count;
    const auto note = [&](const Rule& rule, const std::string& message) {
      return rules_.sources.diagnose({rule.where, message}, Severity::note);
    };
    for (const Pass& pass : rules_.passes) {
      const auto takes_it = [&pass](const Graph& graph) { return applies(pass, graph); };
      if (pass.stage() != Stage::layout && std::ranges::none_of(module_.graphs, takes_it)) {
        report.skipped.push_back(note(
            *pass.rules()[0],
            concat("no graph is at the stage '", to_string(pass.stage()),
                   "', so these rules were not applied: ", join(pass.rules(), ", ", &Rule::name))));
      }
      for (const Rule* rule : pass.rules()) {
        const auto refusal = first_refusals_.find(rule);
        if (rule->standard || fired_.contains(rule) || refusal == first_refusals_.end()) continue;
        report.refusals.push_back(note(*rule, refusal->second));
      }
    }
    return report;
  }

  Module& module_;
  const RuleSet& rules_;
  const RewriteSettings& settings_;
  boost::unordered_flat_map<const Rule*, std::size_t> fired_;
  boost::unordered_flat_map<const Rule*, std::string> first_refusals_;
};

}  // namespace

Report rewrite(Module& module, const RuleSet& rules, const RewriteSettings& settings) try {
  return Rewriter(module, rules, settings).run();
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
} catch (const ArithmeticError& error) {
  throw Error({.message = concat("in a size of the graph, ", error.what())});
}

}  // namespace regraft
