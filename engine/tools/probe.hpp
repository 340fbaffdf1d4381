// Tries a rule at one node without changing the graph, and says how far it gets.
#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "edit/firing.hpp"

namespace regraft::impl {

/// What stopped a rule at one node.
struct Miss {
  static constexpr std::size_t kWholeMatch = std::numeric_limits<std::size_t>::max();

  /// It grows with each test of the match that has passed.
  std::size_t progress = 0;
  /// The part of the rule that failed.
  Where where;
  std::string cause;
  std::string hint = {};
  std::vector<std::string> evidence = {};
  /// The node is not even of the pattern's operator.
  bool remote = false;
  /// How much of a condition's text has held.
  std::size_t held = 0;
};

class Probe {
 public:
  Probe(const Rule& rule, Workspace& workspace);

  /// The nodes that the rule would match if it would fire here, else nothing.
  std::vector<NodeId> rehearse(NodeId node);
  /// Of all ways to match, the one that gets furthest. Absent if the rule would fire.
  std::optional<Miss> miss(NodeId node);

 private:
  using Next = std::function<void(std::size_t)>;
  /// The argument that a slot holds.
  struct Argument {
    NodeId node;
    const Parameter* parameter = nullptr;
  };

  void walk(std::span<const Step> steps, std::size_t progress, const Next& next);
  Miss failure(const Step& step);
  Miss wrong_operator(const Step& step) const;
  Miss unequal(const Step& step);
  Miss unmet(const Code& condition);
  std::string subject(Slot slot) const;

  const Rule& rule_;
  const Graph& graph_;
  Firing firing_;
  Evaluator evaluator_;
  List frame_;
  std::vector<Argument> arguments_;
  std::optional<Miss> furthest_;
  std::string refusal_;
  bool matched_ = false;
};

}  // namespace regraft::impl
