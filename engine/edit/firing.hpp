// Tries one rule at one node: matches it, and carries out its actions in one transaction.
#pragma once

#include <functional>
#include <string>

#include "edit/editor.hpp"
#include "eval/evaluator.hpp"

namespace regraft::impl {

/// A rule's own `error`, or an `ensure` that does not hold.
struct Raised : Fault {
  Raised(const Rule& by, Where place, const std::string& message)
      : Fault(place, message), rule(&by) {}
  const Rule* rule;
};

class Firing {
 public:
  /// Told of each match that could not be carried out, with the reason.
  using RefusalHandler = std::function<void(const Rule&, NodeId, std::string_view)>;

  /// A rehearsal takes each firing back, and so only tells whether the rule would fire.
  enum class Mode : std::uint8_t { real, rehearsal };

  Firing(Workspace& workspace, RefusalHandler on_refusal, Mode mode = Mode::real);
  Firing(const Firing&) = delete;
  Firing& operator=(const Firing&) = delete;

  /// Whether the rule changed the graph. Throws a `Fault` if the rule itself is at fault.
  bool attempt(const Rule& rule, NodeId node);

  using Key = std::vector<double>;
  /// The price class of the rule's `offer` and then its `order by`, if it matches so far.
  std::optional<Key> key(const Rule& rule, NodeId node);
  /// What `turn()` gives from now on.
  void set_turn(double turn) { observations_.turn = turn; }
  /// What `accepted()` gives from now on.
  void set_accepted(bool accepted) { observations_.accepted = accepted; }
  /// `poll` runs before each attempt, and may throw.
  void set_poll(std::function<void()> poll) { poll_ = std::move(poll); }
  /// Refuses from now on what changes where gradients go, unless `host` is null.
  void set_differentiation(const Differentiation* host) { editor_.set_differentiation(host); }
  WorkLimit& work_limit() { return work_limit_; }
  /// What the last successful attempt did.
  const Journal& journal() const { return editor_.journal(); }
  std::size_t refusals() const { return refusals_; }

 private:
  bool start(const Rule& rule, NodeId node);
  bool carry_out();
  void note_matches();
  void perform(const Action& action);
  void replace(const Action& action);
  void clone(const Action& action);
  void redirect(const Action& action);
  Term build(const Code& code, std::span<Term> operands);
  Term build_named(const Code& code, std::span<const Term> operands);
  Term nest(const Code& code, std::span<const Term> operands);
  Term unnest(const Code& code, std::span<const Term> operands);
  Term make_constant(const Code& code, std::span<Term> operands);
  std::vector<ValueId> values(const Code& code, const List& items) const;

  /// These evaluate an action's part. They refuse if it is unknown.
  Term known(const Code& code);
  NodeId node(const Code& code);
  ValueId value(const Code& code, const Term& term) const;
  NodeId position(const Action& action);

  Graph& graph_;
  WorkLimit& work_limit_;
  Typing& typing_;
  Observations observations_;
  Editor editor_;
  Evaluator evaluator_;
  RefusalHandler on_refusal_;
  std::function<void()> poll_;
  Mode mode_;
  std::size_t refusals_ = 0;

  const Rule* rule_ = nullptr;
  NodeId root_;
  List frame_;
  /// New nodes go before this one, with these tags.
  NodeId site_;
  Tags tags_;
  /// The value that the expression at hand replaces, if it is one.
  ValueId replaced_;
};

}  // namespace regraft::impl
