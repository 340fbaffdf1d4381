#include "edit/record.hpp"

#include "ir/text.hpp"

namespace regraft::impl {

Record make_record(const Rule& rule, Place root, const Journal& journal) {
  const Graph& graph = *root.graph;
  Record record{&rule, root, describe(graph, root.node), journal.matched};
  for (const auto& [old, heir] : journal.heirs) {
    if (graph.definition(old) == root.node && graph.result_index(old) == 0)
      record.root_name = concat("%", graph.name(heir));
  }

  using enum Record::Edit;
  for (const NodeId node : journal.created) record.changes.push_back({made, {&graph, node}});
  const auto note = [&](Record::Edit edit, NodeId node) {
    if (!journal.is_new(node)) record.changes.push_back({edit, {&graph, node}});
  };
  for (const auto& change : journal.redirected) note(changed, graph.user(change.subject));
  for (const auto& change : journal.retyped) note(changed, graph.definition(change.subject));
  for (const auto& change : journal.reinferred) note(changed, graph.definition(change.subject));
  for (const auto& change : journal.tagged) note(changed, change.subject);
  for (const auto& change : journal.moved) note(moved, change.subject);
  for (const NodeId node : journal.erased) note(erased, node);
  return record;
}

}  // namespace regraft::impl
