#include "rewrite/rewrite.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <utility>

#include "ir/text.hpp"
#include "ir/verifier.hpp"
#include "rewrite/captures.hpp"
#include "rewrite/effort.hpp"
#include "rewrite/layout.hpp"

namespace regraft::impl {
namespace {

bool is_layout(const Pass& pass) { return pass.stage() == Stage::layout; }

class Rewriter {
 public:
  Rewriter(Module& module, const RuleSet& rules, const RewriteSettings& settings)
      : module_(module), rules_(rules), settings_(settings) {}

  Report run() && {
    if (settings_.layout != nullptr || std::ranges::any_of(rules_.passes, is_layout)) lay_out();
    // A pass finishes with all graphs before the next starts, as they share one step's memory.
    Workspaces workspaces(module_, rules_.formulas, settings_.oracle, settings_.conditions);
    run_passes(workspaces, std::not_fn(is_layout),
               [&](const Rule& rule, Place root, const Journal& journal) {
                 if (settings_.on_firing) settings_.on_firing(make_record(rule, root, journal));
               });
    for (const Graph& graph : module_.graphs) {
      const auto fault = stopped() ? std::nullopt : verify_gradients(graph);
      if (!fault) continue;
      throw Error(
          {.message = concat("after rewriting graph '", graph.header().name, "', ", fault->message),
           .hint = "a rule that retypes a parameter needs another that converts its gradient"});
    }
    return report();
  }

 private:
  bool stopped() const { return firings_ >= settings_.max_firings; }

  const Differentiation* differentiation_after(const Pass& pass) const {
    return pass.stage() == Stage::forward && settings_.differentiation ? &*settings_.differentiation
                                                                       : nullptr;
  }

  void lay_out() {
    const Layout layout(module_);
    const auto publish_all = [&layout](const Graph& tagged) {
      for (const NodeId node : tagged.nodes()) layout.publish(tagged, node);
    };
    if (settings_.layout != nullptr) {
      publish_all(*settings_.layout);
      return;
    }
    Module alone{module_.dialects};
    const Graph& parameters = alone.graphs.emplace_back(layout.extract());
    publish_all(parameters);
    Workspaces workspaces(alone, rules_.formulas, settings_.oracle, settings_.conditions);
    run_passes(workspaces, is_layout, [&](const Rule& rule, Place root, const Journal& journal) {
      const auto [graph, node] = layout.originals(parameters, root.node).front();
      Record record{&rule, {graph, node}, describe(*graph, node), {node}};
      for (const auto& change : journal.tagged) {
        layout.publish(parameters, change.subject);
        for (const auto& original : layout.originals(parameters, change.subject))
          record.changes.push_back({Record::Edit::changed, {original.graph, original.node}});
      }
      if (settings_.on_firing) settings_.on_firing(record);
    });
  }

  Firing::RefusalHandler noting_refusals(const Graph& graph) {
    return [this, &graph](const Rule& rule, NodeId node, std::string_view why) {
      const std::string message = concat("rule '", rule.name, "' matched ", describe(graph, node),
                                         " but was refused: ", why);
      if (rule.required) throw Fault(rule.where, message);
      first_refusals_.try_emplace(&rule, message);
    };
  }

  void run_passes(Workspaces& workspaces, const auto& selected, const auto& announce) {
    std::deque<Firing> firings;
    const auto accepts = [this](double threshold) {
      if (settings_.on_offer) settings_.on_offer(threshold);
      return threshold <= settings_.conditions.effort.value_or(0);
    };
    for (const Pass& pass : rules_.passes) {
      workspaces.add_new_graphs();
      while (firings.size() < workspaces.all.size()) {
        Workspace& workspace = workspaces.all[firings.size()];
        firings.emplace_back(workspace, noting_refusals(workspace.graph)).set_poll(settings_.poll);
      }
      if (!selected(pass)) continue;
      visit_outer_first(workspaces, [&](std::size_t i) {
        Graph& graph = workspaces.all[i].graph;
        if (stopped() || !applies(pass, graph)) return;
        workspaces.memory_model.forget();
        firings[i].set_differentiation(differentiation_after(pass));
        pass.run(graph, firings[i], settings_.disabled, accepts,
                 [&](const Rule& rule, NodeId root) {
                   ++fired_[&rule];
                   ++firings_;
                   announce(rule, Place{&graph, root}, firings[i].journal());
                   return !stopped();
                 });
        if (settings_.after_pass) settings_.after_pass(pass, graph);
      });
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
      if (std::ranges::none_of(module_.graphs, takes_it)) {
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
  std::size_t firings_ = 0;
  boost::unordered_flat_map<const Rule*, std::size_t> fired_;
  boost::unordered_flat_map<const Rule*, std::string> first_refusals_;
};

/// Rehearses on copies, of which no observer hears. Gives 1 if nothing less will do.
double find_effort(const Module& module, const RuleSet& rules, const RewriteSettings& settings) {
  return least_effort(rules, 0, [&](double effort, const OfferListener& on_offer) {
    RewriteSettings quiet{settings.layout, settings.oracle, settings.conditions, settings.disabled};
    quiet.conditions.effort = effort;
    quiet.poll = settings.poll;
    quiet.on_offer = on_offer;
    quiet.differentiation = settings.differentiation;
    Module copy = module.copy();
    try {
      Rewriter(copy, rules, quiet).run();
      return true;
    } catch (const Raised& raised) {
      if (settings.on_retry) settings.on_retry(*raised.rule);
      return false;
    }
  });
}

}  // namespace

bool applies(const Pass& pass, const Graph& graph) {
  return is_layout(pass) || graph.header().stage.value_or(pass.stage()) == pass.stage();
}

Report rewrite(Module& module, const RuleSet& rules, const RewriteSettings& settings) try {
  RewriteSettings settled = settings;
  if (rules.heeds_effort() && !settings.conditions.effort)
    settled.conditions.effort = find_effort(module, rules, settings);
  if (settings.on_effort) settings.on_effort(settled.conditions.effort.value_or(0));
  return Rewriter(module, rules, settled).run();
} catch (const Raised& raised) {
  throw RuleError(*raised.rule, rules.sources.diagnose(raised));
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
} catch (const ArithmeticError& error) {
  throw Error({.message = concat("in a size of the graph, ", error.what())});
}

}  // namespace regraft::impl
