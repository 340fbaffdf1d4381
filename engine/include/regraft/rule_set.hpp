// Loading rules, and reading and rewriting graphs with them.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "regraft/graph.hpp"

namespace regraft::impl {
struct RuleSet;
}

#pragma GCC visibility push(default)
namespace regraft {

/// Of the library that is running, as "MAJOR.MINOR.PATCH".
const char* version();

/// A function of the host's, which rules call like any other. Values and nodes among its arguments
/// are valid until it returns. Threads that share a rule set call it at the same time.
///
/// An `Error` from it is reported at the call's place in the rule. Other exceptions pass through.
struct NativeFunction {
  std::size_t arity = 0;
  std::function<Term(std::span<const Term>)> call = {};
};

struct RuleSources {
  /// What to load: names of standard sets, names in `texts`, or paths of rule and dialect files.
  std::vector<std::string> sets = {};
  /// Files that are not on disk, by name. `use` finds them too.
  std::map<std::string, std::string> texts = {};
  /// As `-D` takes them.
  std::map<std::string, std::string> options = {};
  std::map<std::string, NativeFunction> functions = {};
  /// Whether to declare the tensor types and PyTorch's operators, which the standard sets need.
  bool standard_dialects = true;
  /// By default, the folder that was installed with the library.
  std::filesystem::path standard_folder = {};
};

/// What one firing did. Its nodes are those of the copy being rewritten, and erased ones can still
/// be read. So the tags of `matched` tell where the nodes in `made` came from.
struct Firing {
  std::string rule;
  /// Where the rule stands.
  std::string file;
  std::size_t line = 0;
  /// The root comes first.
  std::vector<Node> matched = {};
  std::vector<Node> made = {}, changed = {}, moved = {}, erased = {};
};

struct RewriteOptions {
  std::function<void(const Firing&)> on_firing = {};
  /// Asked before each attempt at a match. Once it says so, rewriting throws `Cancelled`.
  std::function<bool()> cancelled = {};
  /// Runs a graph of constants and one call, for rules that ask for the `elements` of its results.
  /// It gives a flat list of numbers for each output, or no outputs if it cannot run the call.
  std::function<std::vector<Term>(const Graph&)> evaluator = {};
};

class Cancelled : public Error {
 public:
  Cancelled() : Error(Diagnostic{"rewriting was cancelled"}) {}
};

struct Rewritten {
  Graph graph;
  /// How often each rule fired. Rules that never did are absent.
  std::map<std::string, std::size_t> fired;
  /// On rules that matched but were always refused, and on those of a stage that no graph is at.
  std::vector<Diagnostic> notes;
};

/// Checked rules and their dialects. It never changes, so threads can share one.
class RuleSet {
 public:
  /// Throws an `Error` with all the mistakes that it finds.
  explicit RuleSet(const RuleSources& sources);

  const std::vector<Diagnostic>& warnings() const;

  /// These give the last graph of a file. `name` stands for the file in diagnostics.
  Graph parse(std::string text, std::string name = "<graph>") const;
  Graph read(const std::filesystem::path& path) const;

  /// Rewrites a copy of the graph's whole file. The graph may come from another rule set.
  Rewritten rewrite(const Graph& graph, const RewriteOptions& options = {}) const;

 private:
  friend impl::Access;
  std::shared_ptr<const impl::RuleSet> rules_;
};

}  // namespace regraft
#pragma GCC visibility pop
