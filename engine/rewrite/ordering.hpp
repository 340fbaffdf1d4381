// Which sets may run together, and the order in which their rules run: by stage, then by `before`
// and `after`, then by phase, then as given.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "rewrite/pass.hpp"
#include "syntax/ast.hpp"

namespace regraft::impl {

/// The phase of rules that name none.
inline constexpr std::string_view kDefaultPhase = "default";

struct Placement {
  Stage stage = Stage::step;
  std::string_view phase = kDefaultPhase;
  friend bool operator==(const Placement&, const Placement&) = default;
};

/// The rules of one set, in its own order.
struct SetPlan {
  struct Entry {
    const Rule* rule;
    Placement placement;
  };
  std::string name;
  std::vector<Entry> rules = {};
  std::vector<ast::Ordering> orderings = {};

  /// Appends the rules of a used file that are not here yet.
  void splice(const SetPlan& used);
};

/// One name after `provides`, `requires` or `conflicts`. Without a name, a set provides its own.
struct Relation {
  std::string_view keyword;
  Where name;
  std::string set;
};

/// A fault for each requirement that no set provides, and each conflict that another set does.
std::vector<Fault> check_relations(std::span<const Relation> relations);

/// These throw a `Fault`.
Placement check_placement(const ast::StageChange& syntax, std::span<const Where> phases);
std::vector<Pass> order_passes(std::span<const SetPlan> sets, std::span<const Where> phases);

}  // namespace regraft::impl
