// Edits a graph in transactions. A firing's edits are made at once, so that its later actions see
// them, and are then either committed or taken back together.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "edit/gradient_paths.hpp"
#include "edit/journal.hpp"
#include "edit/naming.hpp"
#include "edit/reinference.hpp"
#include "edit/safety.hpp"
#include "edit/typed_calls.hpp"
#include "edit/workspace.hpp"

namespace regraft::impl {

/// Every edit, and `commit`, may throw a `Refusal`, which the caller must follow with `roll_back`.
class Editor {
 public:
  /// `observations` is what the rule that is firing has looked at.
  Editor(Workspace& workspace, const Observations& observations)
      : workspace_(workspace),
        graph_(workspace.graph),
        safety_(workspace, journal_, observations),
        naming_(graph_) {}

  void set_differentiation(const Differentiation* host);
  void begin(std::span<const std::string> changes);
  void note_matched(NodeId node);

  /// Adds a node before `position`. Gives none if nothing can tell its result types.
  NodeId build(const Operator& op, std::span<Term> arguments, const Term* annotation,
               NodeId position, const Tags& tags);
  /// The same with result types that are trusted. Only their strides are inferred.
  NodeId build_typed(const Operator& op, std::span<const Term> arguments, const List& types,
                     NodeId position, const Tags& tags);
  /// The same with no check at all.
  NodeId insert(const Operator& op, std::span<const Term> arguments, std::span<const Term> types,
                NodeId position, const Tags& tags);
  NodeId clone(NodeId original, NodeId position);
  /// Adds to the module a graph that computes the outputs from the inputs, and from the values that
  /// it gives beside its name. It goes again unless a new node comes to name it.
  std::pair<GraphName, std::vector<ValueId>> nest(std::span<const ValueId> inputs,
                                                  std::span<const ValueId> outputs);
  /// Copies a nested graph's nodes to before `position`, and gives its outputs.
  List unnest(const Graph& body, std::span<const ValueId> inputs, NodeId position);
  /// Asks that a new value be called after `word` and after the name of `source`.
  void suggest_name(ValueId value, std::string_view word, ValueId source = {});

  /// Turns all uses of `old` to `replacement`, which takes its name if it is new.
  void replace(ValueId old, ValueId replacement);
  void redirect(std::span<const UseId> uses, ValueId replacement);
  void retype(ValueId value, const Term& type);
  void move(NodeId node, NodeId position);
  void erase(NodeId node);
  void tag(NodeId node, const std::string& name, const Term& value);

  /// Checks the outcome, erases what is left unused and names what is new. Gives false if the
  /// firing changed nothing. The journal stays readable until the next `begin`.
  bool commit();
  /// Checks the outcome as `commit` does, but then takes the edits back.
  bool rehearse();
  void roll_back();
  const Journal& journal() const { return journal_; }

 private:
  struct NameHint {
    std::string_view word;
    ValueId source;
  };

  void require_call(NodeId node, std::string_view edit) const;
  void inherit_tags(NodeId heir, NodeId replaced);
  void substitute(ValueId old, std::span<const UseId> uses, ValueId replacement, bool whole);
  void check_gradients(ValueId old, std::span<const UseId> uses, ValueId replacement);
  /// Checks the operands of the nodes that have been made since the last call, or the last move.
  void place_new_nodes();
  /// Moves `source` up to before `reader`, with what it is computed from, if it can.
  bool hoist(NodeId source, NodeId reader);
  void shift(NodeId node, NodeId position);
  void sharpen(ValueId value, const Term& type);
  void reinfer(ValueId value, const Term& type);
  /// Checks all that can only be judged from the finished firing.
  void settle();
  ValueId parameter_like(const Graph& body, NodeId node, NodeId position);
  void spend_on_checks(std::size_t edits);
  void set_operand(UseId use, ValueId value);
  void set_type(ValueId value, const Term& type);
  void relocate(NodeId node, NodeId position);
  void remove(NodeId node);
  List fitted(const Operator& op, std::span<const Term> arguments, NodeId position);
  Term with_values(const Term& argument, NodeId position);
  void sweep();
  void drop_unnamed_graphs();
  void name_new_values();

  Workspace& workspace_;
  Graph& graph_;
  Journal journal_;
  Safety safety_;
  std::optional<GradientPaths> gradient_paths_;
  Naming naming_;
  /// By value, from the first that the firing has made.
  std::vector<NameHint> hints_;
  std::size_t first_new_value_ = 0;
  std::vector<Disturbance> disturbances_;
  /// The names of the graphs that the firing has made.
  std::vector<std::string> nested_;

  TypedCalls typed_calls_{graph_};
  /// The last value that was found to hold each symbolic size.
  boost::unordered_flat_map<Term, ValueId> size_holders_;
  // Scratch space that keeps its capacity from one firing to the next.
  std::vector<UseId> uses_;
  std::vector<NodeId> suspects_;
};

}  // namespace regraft::impl
