// Edits a graph in transactions. A firing's edits are made at once, so that its later actions see
// them, and are then either committed or taken back together.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "rewrite/journal.hpp"
#include "rewrite/naming.hpp"
#include "rewrite/safety.hpp"
#include "rewrite/typing.hpp"

namespace regraft {

/// Every edit, and `commit`, may throw a `Refusal`, which the caller must follow with `roll_back`.
class Editor {
 public:
  Editor(Graph& graph, const Dialects& dialects, Typing& typing)
      : graph_(graph),
        dialects_(dialects),
        typing_(typing),
        safety_(graph, journal_, typing),
        naming_(graph) {}

  void begin(std::span<const std::string> changes);
  void note_matched(NodeId node) { journal_.matched.push_back(node); }

  /// Adds a node before `position`. Gives none if nothing can tell its result types.
  NodeId build(const Operator& op, List arguments, const std::optional<Term>& annotation,
               NodeId position, const Tags& tags);
  NodeId clone(NodeId original, NodeId position);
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
  void roll_back();
  const Journal& journal() const { return journal_; }

 private:
  struct NameHint {
    ValueId value;
    std::string_view word;
    ValueId source;
  };

  void require_call(NodeId node, std::string_view edit) const;
  void substitute(ValueId old, std::span<const UseId> uses, ValueId replacement, bool whole);
  void sweep();
  void name_new_values();

  Graph& graph_;
  const Dialects& dialects_;
  Typing& typing_;
  Journal journal_;
  Safety safety_;
  Naming naming_;
  std::vector<NameHint> hints_;
  std::vector<std::pair<ValueId, ValueId>> heirs_;  // each old value with its new replacement
};

}  // namespace regraft
