#include "proof/prove.hpp"

#include <algorithm>
#include <deque>
#include <future>
#include <set>
#include <thread>

#include "proof/claims.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::proof {
namespace {

/// What the ranks of one stage run.
struct Program {
  explicit Program(Unwritten given)
      : rules(std::move(given.rules)),
        module(std::move(given.module)),
        settings(std::move(given.settings)) {}

  void make() {
    settings.on_firing = [this](const Record& record) {
      for (const auto& [edit, place] : record.changes) {
        if (edit == Record::Edit::changed) changers[place] = record.rule;
        if (edit != Record::Edit::made) continue;
        makers[place] = record.rule;
        communicates_by_own_rule |=
            !record.rule->standard && place.graph->op(place.node).traits.collective;
      }
    };
    rewrite(module, *rules, settings);
    facts.emplace(module, *rules);
  }

  std::shared_ptr<const RuleSet> rules;
  Module module;
  RewriteSettings settings;
  std::optional<Facts> facts;
  std::map<Place, const Rule*> makers, changers;
  bool communicates_by_own_rule = false;
};

std::vector<ValueId> with_role(const Graph& graph, Role role) {
  std::vector<ValueId> all;
  for (const NodeId node : graph.nodes()) {
    if (graph.op(node).role == role) all.push_back(graph.result(node));
  }
  return all;
}

/// Those that no other graph runs.
std::vector<const Graph*> outer_graphs(const Module& module) {
  std::set<std::string> nested;
  for (const Graph& graph : module.graphs) {
    for (const NodeId node : graph.nodes()) {
      for (const Term& argument : module.graphs.size() > 1 ? graph.arguments(node) : List()) {
        if (const auto* body = argument.get<GraphName>()) nested.insert(body->name);
      }
    }
  }
  std::vector<const Graph*> all;
  for (const Graph& graph : module.graphs) {
    if (!nested.contains(graph.header().name)) all.push_back(&graph);
  }
  return all;
}

class Prover {
 public:
  Prover(Unwritten given, const ReadWith& read) : original_(given.module.copy()), read_(read) {
    programs_.emplace_back(std::move(given)).make();
    facts_.emplace(original_, *programs_.front().rules);
  }

  Verdict run() try {
    const std::vector<const Graph*> graphs = outer_graphs(original_);
    if (graphs.empty()) throw Error({.message = "the file has no graph to prove"});
    refuse_placed(graphs);
    read_mesh(graphs);
    std::string summary;
    for (const Graph* graph : graphs) {
      Proof proof;
      proof.domain.mesh = mesh_;
      proof.meetings = Meetings(programs_.size());
      for (const Program& program : programs_)
        proof.domain.symbols.assume_divisible(program.module, original_);
      if (const auto failure = prove_graph(proof, *graph, summary)) return {report(*failure)};
    }
    return {{}, summary};
  } catch (const Fault& fault) {
    const auto has_it = [&](const Program& x) {
      return !x.rules->sources.diagnose(fault).file.empty();
    };
    const auto found = std::ranges::find_if(programs_, has_it);
    throw Error(
        (found != programs_.end() ? *found : programs_.front()).rules->sources.diagnose(fault));
  }

 private:
  static const Graph& rewritten(const Program& program, const Graph& original) {
    return *program.module.find_graph(original.header().name);
  }

  void refuse_placed(const std::vector<const Graph*>& graphs) {
    for (const Graph* graph : graphs) {
      for (const ValueId parameter : with_role(*graph, Role::param)) {
        if (facts_->ask(*graph, "is_divided", {parameter}) != Term(true)) continue;
        throw Error({.message = concat("the parameter ", source_name(*graph, parameter),
                                       " is divided already"),
                     .hint = "give the graph of one process, and the sets that divide it"});
      }
    }
  }

  /// The parameters' tags say which ranks share a batch, and whether stages have their own
  /// programs.
  void read_mesh(const std::vector<const Graph*>& graphs) {
    Program& first = programs_.front();
    mesh_ = first.facts->mesh(rewritten(first, *graphs.front()));
    std::string option;
    for (const Graph* original : graphs) {
      const Graph& graph = rewritten(first, *original);
      for (const ValueId parameter : with_role(graph, Role::param)) {
        const auto ask = [&](std::string_view function) {
          return first.facts->ask(graph, function, {parameter});
        };
        mesh_.batches &= ~first.facts->axes_of(graph, ask("sharing_axes"), mesh_).value_or(0);
        averaged_ = averaged_ || ask("is_placed") == Term(true);
        if (const Term stages = ask("stage_axis"); stages.is<List>()) {
          mesh_.stages = first.facts->axes_of(graph, stages.as<List>().at(0), mesh_).value_or(0);
          option = stages.as<List>().at(1).as<std::string>();
        }
      }
    }
    if (mesh_.stages != 0 && first.rules->options.at(option) != Term(0)) {
      throw Error({.message = concat("a proof covers every value of the option ", option),
                   .hint = "leave the option out"});
    }
    for (std::int64_t stage = 1; stage < mesh_.size(mesh_.stages); ++stage)
      programs_.emplace_back(read_({{option, std::to_string(stage)}}));
    make_later_stages();
    // Where nothing speaks of the batches' mean, regraft.compile adds a set that takes it.
    averaged_ = averaged_ || std::ranges::any_of(programs_, &Program::communicates_by_own_rule);
  }

  /// Rewriting takes most of the time, and the stages share nothing.
  void make_later_stages() {
    const std::size_t cores = std::max(std::thread::hardware_concurrency(), 1U);
    std::deque<std::future<void>> running;
    for (std::size_t next = 1; next < programs_.size() || !running.empty();) {
      if (next < programs_.size() && running.size() < cores) {
        running.push_back(std::async(std::launch::async, &Program::make, &programs_[next++]));
      } else {
        running.front().get();
        running.pop_front();
      }
    }
  }

  /// What the rules rely on of an input, if the host has promised it.
  Term promise(const Graph& original, ValueId input) {
    Program& first = programs_.front();
    const Term relied = first.facts->ask(rewritten(first, original), "promise", {input});
    if (!relied.is<List>()) return {};
    const auto option = first.rules->options.find(relied.as<List>().at(0).as<std::string>());
    const bool given = option != first.rules->options.end() && option->second == Term(true);
    return given ? relied.as<List>().at(1) : Term();
  }

  Placed source(Proof& proof, Follower& original, ValueId value, bool is_input) {
    const Graph& graph = original.graph();
    const std::string name = source_name(graph, value);
    const Term promised = is_input ? promise(graph, value) : Term();
    if (promised == Term("zero")) {
      conditions_.push_back(name + " is zero");
      return Domain::zeros(original.shape_of(value));
    }
    const AxisSet alike = facts_->axes_of(graph, promised, mesh_).value_or(0);
    if (alike != 0) conditions_.push_back(concat(name, " is the same along ", mesh_.text(alike)));
    const Key key = Key(Form::leaf) << proof.domain.terms.literal(value);
    Placed content =
        proof.domain.leaf(key, is_input ? mesh_.batches & ~alike : 0, original.shape_of(value));
    proof.suspects.note_original(content, name);
    return content;
  }

  /// Gives each stage its share of a parameter or an input. All were read from one text, so a value
  /// has one id in all.
  static void distribute(std::deque<Follower>& stages, ValueId value, const Placed& whole) {
    bool held = false;
    for (Follower& stage : stages) {
      try {
        const Shape shape = stage.shape_of(value);
        const auto share = as_placed(stage, value, whole);
        if (share ? share->own_shape() != shape : product(shape) != kNone)
          throw Obstacle("its type is not what its tags leave of the original's");
        held = held || share;
        stage.give(value, {share.value_or(Domain::zeros(shape))});
        if (!held && &stage == &stages.back()) throw Obstacle("no stage holds it");
      } catch (const Obstacle& obstacle) {
        throw Stopped{{stage.site(stage.graph().definition(value)), obstacle.what()}, false};
      }
    }
  }

  static void run_together(Proof& proof, std::deque<Follower>& stages) {
    while (true) {
      const std::size_t moves = proof.meetings.moves();
      std::vector<Doubt> waiting;
      for (Follower& stage : stages) {
        if (auto doubt = stage.advance()) waiting.push_back(*std::move(doubt));
      }
      if (waiting.empty()) return;
      if (proof.meetings.moves() != moves) continue;
      const auto why = [](const Doubt& x) {
        return concat("stage ", x.site.stage, " waits ", x.cause);
      };
      throw Stopped{
          {waiting.front().site, "the stages may deadlock: " + join(waiting, ", and ", why)},
          false};
    }
  }

  std::optional<Failure> prove_graph(Proof& proof, const Graph& graph, std::string& summary) try {
    conditions_.clear();
    Follower original(proof, *facts_, graph);
    std::deque<Follower> stages;
    for (Program& program : programs_) {
      Follower& stage =
          stages.emplace_back(proof, *program.facts, rewritten(program, graph), stages.size());
      stage.check_types_from(graph.node_capacity());
      for (const Role role : {Role::param, Role::input}) {
        if (with_role(stage.graph(), role) != with_role(graph, role))
          throw Stopped{{stage.site(stage.graph().last()),
                         "the step has other parameters or inputs than the original"},
                        false};
      }
    }
    for (const Role role : {Role::param, Role::input}) {
      for (const ValueId value : with_role(graph, role)) {
        const Placed whole = source(proof, original, value, role == Role::input);
        original.give(value, {whole});
        distribute(stages, value, whole);
      }
    }
    if (const auto waiting = original.advance())
      throw Stopped{{waiting->site, "it waits for other stages"}, true};
    Claims claims(proof, original, averaged_);
    proof.calls.close();
    proof.suspects.close();
    run_together(proof, stages);
    if (auto failure = claims.check(stages)) return failure;
    summary += summarize(proof, original);
    return std::nullopt;
  } catch (const Stopped& stopped) {
    return Failure{"", stopped.doubt, stopped.in_original};
  }

  std::string summarize(const Proof& proof, const Follower& original) const {
    std::int64_t ranks = 1;
    for (const std::int64_t size : mesh_.sizes) ranks *= size;
    std::string text = concat(
        "proved: ", ranks == 1 ? "1 rank computes" : concat(ranks, " ranks together compute"),
        " the ", counted(original.outputs().size(), "output"), " and ",
        counted(original.gradients().size(), "gradient"), " of ", original.graph().header().name,
        "\n");
    for (const auto& [symbol, multiple] : proof.domain.symbols.multiples())
      text += concat("  where ", symbol, " is a multiple of ", multiple, "\n");
    for (const std::string& condition : conditions_) text += concat("  where ", condition, "\n");
    if (!averaged_ && mesh_.batches != 0 && !with_role(original.graph(), Role::param).empty())
      text += "  each for its own batch, as no set places the parameters\n";
    return text;
  }

  std::vector<Diagnostic> report(const Failure& failure) const {
    const auto& [stage, place] = failure.doubt.site;
    const bool staged = programs_.size() > 1 && !failure.in_original;
    std::string message = concat("not proved at ", describe(*place.graph, place.node),
                                 staged ? concat(" of stage ", stage) : "", ": ",
                                 failure.doubt.cause, "\n  ", print(*place.graph, place.node));
    for (const char* tag : {"module", "source"}) {
      if (const Term text = place.graph->tags(place.node).get(tag); text.is<std::string>())
        message += concat("\n  ", tag, ": ", printable(text.as<std::string>()));
    }
    if (!failure.subject.empty())
      message += concat("\n  so ", failure.subject, " may differ from the original's");
    std::vector<Diagnostic> all{{.message = message}};
    const Program& program = programs_[stage];
    for (const auto& [authors, verb] :
         {std::pair(&program.makers, "made"), std::pair(&program.changers, "last changed")}) {
      const auto found = authors->find(place);
      if (found == authors->end()) continue;
      const Rule& rule = *found->second;
      all.push_back(program.rules->sources.diagnose(
          {rule.where, concat("the rule ", rule.name, " ", verb, " that node")}, Severity::note));
    }
    return all;
  }

  Module original_;
  const ReadWith& read_;
  std::deque<Program> programs_;
  std::optional<Facts> facts_;
  Mesh mesh_;
  bool averaged_ = false;
  /// What the host has promised of the inputs of the graph at hand.
  std::vector<std::string> conditions_;
};

}  // namespace

Verdict prove(const ReadWith& read) { return Prover(read({}), read).run(); }

}  // namespace regraft::impl::proof
