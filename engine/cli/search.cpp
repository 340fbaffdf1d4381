#include "cli/search.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <limits>
#include <map>
#include <numeric>
#include <sstream>

#include "cli/predictions.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"
#include "tools/blocks.hpp"

namespace regraft::impl::cli {
namespace {

constexpr std::size_t kListed = 10;
/// A graph up to this size is planned as it is.
constexpr std::size_t kSmallGraph = 3000;
/// Work is counted in nodes and done in fixed rounds, so every machine finds the same.
constexpr std::size_t kMostNodes = 600'000;
constexpr std::size_t kRound = 4;
constexpr double kNoLimit = std::numeric_limits<double>::infinity();

/// The graph at some depth.
struct Sample {
  std::string text;
  double depth;
};

/// What a rank needs under a family's members that have no pipeline.
struct Family {
  double compute_seconds = kNoLimit, activation_bytes = kNoLimit, weight_bytes = 0;
};

struct Outcome {
  Candidate candidate;
  std::size_t nodes = 0;
  /// Why the rules do not take it.
  std::string refusal = {};
};

/// The rows of the first input that has several dimensions, and a number that divides the count
/// of matrices in each parameter that stacks them.
std::pair<std::int64_t, std::int64_t> rows_and_experts(const Graph& step, const Conditions& given) {
  std::int64_t rows = 0;
  std::int64_t experts = 0;
  const auto number = [&given](const std::string& symbol) {
    return given.sizes.contains(symbol) ? std::optional(given.sizes.at(symbol)) : std::nullopt;
  };
  for (const NodeId node : step.nodes()) {
    const Role role = step.op(node).role;
    if (role != Role::param && role != Role::input) continue;
    const auto* type = step.type(step.result(node)).get<TensorType>();
    if (type == nullptr || type->shape.size() < 2) continue;
    const std::int64_t count = size_of(type->shape[0]).evaluate(number).value_or(1);
    if (role == Role::input && rows == 0) rows = count;
    if (role == Role::param && type->shape.size() == 3) experts = std::gcd(experts, count);
  }
  return {std::max<std::int64_t>(rows, 1), std::max<std::int64_t>(experts, 1)};
}

/// Its mesh tells the number of ranks.
Candidate read_candidate(std::string_view line, const RuleArguments& given) {
  std::istringstream words{std::string(line)};
  Candidate made{.rules = given};
  std::erase_if(made.rules.definitions,
                [](const std::string& d) { return d.starts_with("world="); });
  words >> made.family >> made.batches >> made.stages >> made.micro_batches >> made.copies;
  for (std::string word; words >> word;)
    (word.find('=') == std::string::npos ? made.rules.sets : made.rules.definitions)
        .push_back(word);
  return made;
}

class Search {
 public:
  Search(const PlanArguments& arguments, Progress& progress)
      : arguments_(arguments.job),
        progress_(progress),
        text_(read_input(sources_, arguments_.graph)),
        whole_(without_rules(arguments_), sources_, text_, progress) {
    if (whole_.module.graphs.empty()) throw Error({.message = "the file has no graph to plan"});
    const Graph& step = whole_.module.graphs.back();
    blocks_ = find_blocks(step).size();
    const auto [rows, experts] = rows_and_experts(step, whole_.settings.conditions);
    JobArguments asking = arguments_;
    asking.rules.sets.insert(asking.rules.sets.end(),
                             {"schedule", standard_folder() / "lib" / "search.rules"});
    asking.rules.definitions.insert(asking.rules.definitions.end(),
                                    {concat("node=", arguments.node), concat("rows=", rows),
                                     concat("experts=", experts), concat("blocks=", blocks_)});
    options_ = Job(asking, sources_, text_, progress).rules->options;
    if (!options_.at("mesh").as<std::string>().empty() || options_.at("world") == Term(1)) {
      throw Error({.message = "a search takes the number of ranks, and finds the mesh",
                   .hint = "give -D world=N with N above 1, and no -D mesh"});
    }
    const auto limit = static_cast<double>(options_.at("device_memory").as<std::int64_t>());
    if (limit > 0) memory_ = limit * options_.at("memory_fraction").as<double>();
  }

  Findings run() && {
    std::vector<Candidate> pipelines;
    std::vector<Candidate> others;
    for (const std::string_view line : split_lines(options_.at("candidates").as<std::string>())) {
      const Candidate next = read_candidate(line, arguments_.rules);
      (next.stages > 1 ? pipelines : others).push_back(next);
    }
    try_all(others);
    std::ranges::stable_sort(pipelines, std::greater(),
                             [this](const Candidate& each) { return highest_pace(each); });
    try_all(pipelines);
    if (found_.best.empty()) throw nothing_fits();
    return std::move(found_);
  }

 private:
  static JobArguments without_rules(JobArguments arguments) {
    std::erase_if(arguments.rules.sets,
                  [](const std::string& set) { return !set.ends_with(".ops"); });
    arguments.rules.definitions.clear();
    arguments.disabled.clear();
    return arguments;
  }

  /// Were a pipeline to compute as its family does, send for nothing, and idle as little as any
  /// can.
  double highest_pace(const Candidate& pipeline) const {
    const auto kin = families_.find(pipeline.family);
    if (kin == families_.end()) return kNoLimit;
    const auto stages = static_cast<double>(pipeline.stages);
    const auto parts = static_cast<double>(pipeline.micro_batches);
    const auto& [compute_seconds, activation_bytes, weight_bytes] = kin->second;
    // The first stage holds a micro-batch for each stage, and its weights with their gradients.
    const double held =
        (std::min(stages / parts, 1.0) * activation_bytes) + (pipeline.copies * weight_bytes);
    if (held / stages > memory_) return 0;
    const double idle = (stages - 1) / (3 * parts);
    return static_cast<double>(pipeline.batches) * stages / (compute_seconds * (1 + idle));
  }

  void try_all(const std::vector<Candidate>& candidates) {
    std::vector<std::future<Outcome>> round;
    const auto finish_round = [&] {
      for (auto& each : std::exchange(round, {})) note(each.get());
    };
    for (const Candidate& each : candidates) {
      const double bar = found_.best.size() < kListed ? 0 : found_.best.back().pace();
      if (each.stages > 1 && highest_pace(each) <= bar) {
        ++found_.ruled_out;
      } else if (nodes_ > kMostNodes) {
        ++found_.untried;
      } else {
        progress_.show(concat("planning candidate ", found_.planned + found_.refused + 1));
        round.push_back(std::async(std::launch::async, &Search::plan, this, each,
                                   std::cref(samples(static_cast<std::size_t>(each.stages)))));
      }
      if (round.size() == kRound) finish_round();
    }
    finish_round();
  }

  /// Two short forms of the graph, or else the graph itself.
  const std::vector<Sample>& samples(std::size_t stages) {
    std::vector<Sample>& made = samples_[stages];
    if (!made.empty()) return made;
    const std::size_t least = std::max<std::size_t>(stages, 2);
    if (whole_.module.graphs.back().size() > kSmallGraph && 3 * least < blocks_) {
      for (const std::size_t depth : {least, 2 * least}) {
        if (const auto module = shortened(whole_.module, depth, stages))
          made.push_back({print(*module), static_cast<double>(depth)});
      }
    }
    found_.extrapolated |= made.size() == 2;
    if (made.size() < 2) made = {{std::string(text_), static_cast<double>(blocks_)}};
    return made;
  }

  /// The first stage holds the most, so the others are planned only if that one fits.
  Outcome plan(const Candidate& candidate, const std::vector<Sample>& samples) const {
    Outcome first = predict(candidate, samples, true);
    if (candidate.stages == 1 || !first.refusal.empty() || first.candidate.peak_bytes > memory_)
      return first;
    Outcome all = predict(candidate, samples, false);
    all.nodes += first.nodes;
    return all;
  }

  Outcome predict(Candidate candidate, const std::vector<Sample>& samples, bool alone) const try {
    JobArguments given = arguments_;
    given.rules = candidate.rules;
    Sources sources;
    Progress silent(true);
    std::deque<Prediction> made;
    std::size_t nodes = 0;
    for (const Sample& sample : samples) {
      const Where text = sources.add(given.graph, sample.text);
      for (const Job& job : made.emplace_back(given, sources, text, silent, alone).jobs)
        nodes += job.module.graphs.back().node_capacity();
    }
    const double span = samples.back().depth - samples.front().depth;
    const double further =
        span > 0 ? (static_cast<double>(blocks_) - samples.back().depth) / span : 0;
    for (std::size_t stage = 0; stage < made.back().plans.size(); ++stage) {
      const auto at_full_depth = [&](const auto& figure) {
        const auto of = [&](const Prediction& each) {
          return static_cast<double>(std::invoke(figure, each.plans.at(stage)));
        };
        return of(made.back()) + (further * (of(made.back()) - of(made.front())));
      };
      const double resident = at_full_depth(&Plan::resident_bytes);
      const double step =
          at_full_depth([](const Plan& p) { return p.compute_seconds + p.exposed_seconds; });
      const double peak = at_full_depth([](const Plan& p) { return p.moments[p.peak].live_bytes; });
      const double update = resident * options_.at("update_seconds").as<double>();
      candidate.step_seconds = std::max(candidate.step_seconds, step + update);
      candidate.compute_seconds += at_full_depth(&Plan::compute_seconds);
      candidate.resident_bytes = std::max(candidate.resident_bytes, resident);
      candidate.peak_bytes = std::max(candidate.peak_bytes, peak);
    }
    return {std::move(candidate), nodes};
  } catch (const RuleError& error) {
    return {.candidate = {}, .refusal = error.what()};
  }

  void note(Outcome outcome) {
    nodes_ += outcome.nodes;
    ++(outcome.refusal.empty() ? found_.planned : found_.refused);
    if (!outcome.refusal.empty()) {
      refusal_ = std::move(outcome.refusal);
      return;
    }
    const Candidate& planned = outcome.candidate;
    if (planned.stages == 1) {
      Family& kin = families_[planned.family];
      const double copies = 1 + options_.at("optimizer_state").as<double>();
      kin.compute_seconds = std::min(kin.compute_seconds, planned.compute_seconds);
      kin.activation_bytes =
          std::min(kin.activation_bytes, planned.peak_bytes - planned.resident_bytes);
      kin.weight_bytes = std::max(kin.weight_bytes, planned.resident_bytes / copies);
    }
    least_bytes_ = std::min(least_bytes_, planned.peak_bytes);
    if (planned.peak_bytes > memory_) {
      ++found_.too_large;
      return;
    }
    auto& best = found_.best;
    best.insert(std::ranges::upper_bound(best, planned.pace(), std::greater(), &Candidate::pace),
                planned);
    if (best.size() > kListed) best.pop_back();
  }

  Error nothing_fits() const {
    if (found_.planned == 0) return Error({.message = "the rules take no candidate: " + refusal_});
    return Error({.message = concat("no mesh fits ", size_text(std::llround(memory_)),
                                    " of each rank's memory: the least that one needs is ",
                                    size_text(std::llround(least_bytes_))),
                  .hint = "take more ranks, or capture a smaller batch"});
  }

  JobArguments arguments_;
  Progress& progress_;
  Sources sources_;
  Where text_;
  Job whole_;
  std::size_t blocks_ = 0, nodes_ = 0;
  std::map<std::string, Term> options_;
  double memory_ = kNoLimit;
  double least_bytes_ = kNoLimit;
  std::string refusal_;
  /// By the number of stages.
  std::map<std::size_t, std::vector<Sample>> samples_;
  std::map<std::string, Family> families_;
  Findings found_;
};

}  // namespace

Findings search(const PlanArguments& arguments, Progress& progress) {
  return Search(arguments, progress).run();
}

}  // namespace regraft::impl::cli
