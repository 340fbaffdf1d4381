#include "analysis/prefix_sum_tree.hpp"

#include <utility>

namespace regraft::impl {
namespace {

/// Scatters the indices, which keeps the tree balanced without any randomness.
std::uint64_t priority(NodeId node) {
  std::uint64_t bits = (node.index + 1ULL) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  return (bits ^ (bits >> 27U)) * 0x94d049bb133111ebULL;
}

}  // namespace

void PrefixSumTree::set(NodeId node, const Entry& entry) {
  if (node.index >= branches_.size()) branches_.resize(graph_.node_capacity());
  branches_[node.index].own = entry;
  root_ = with(root_, node);
}

void PrefixSumTree::erase(NodeId node) { root_ = without(root_, node); }

Entry PrefixSumTree::before(NodeId node) const {
  const NodeId last = graph_.previous(node);
  return last ? over({}, last) : Entry();
}

Entry PrefixSumTree::over(NodeId branch, NodeId first, NodeId last) const {
  if (!branch || (!first && !last)) return sum(branch);
  const Branch& here = branches_[branch.index];
  if (first && graph_.precedes(branch, first)) return over(here.right, first, last);
  if (last && graph_.precedes(last, branch)) return over(here.left, first, last);
  return over(here.left, first, {}) + here.own + over(here.right, {}, last);
}

NodeId PrefixSumTree::with(NodeId branch, NodeId node) {
  if (!branch || branch == node) return summed(node);
  const bool to_left = graph_.precedes(node, branch);
  NodeId& side = to_left ? branches_[branch.index].left : branches_[branch.index].right;
  side = with(side, node);
  if (priority(side) < priority(branch)) return summed(branch);
  const NodeId risen = side;
  NodeId& inner = to_left ? branches_[risen.index].right : branches_[risen.index].left;
  side = std::exchange(inner, branch);
  summed(branch);
  return summed(risen);
}

NodeId PrefixSumTree::without(NodeId branch, NodeId node) {
  if (!branch) return branch;
  Branch& here = branches_[branch.index];
  if (branch == node) return joined(std::exchange(here.left, {}), std::exchange(here.right, {}));
  NodeId& side = graph_.precedes(node, branch) ? here.left : here.right;
  side = without(side, node);
  return summed(branch);
}

NodeId PrefixSumTree::joined(NodeId left, NodeId right) {
  if (!left || !right) return left ? left : right;
  if (priority(left) > priority(right)) {
    branches_[left.index].right = joined(branches_[left.index].right, right);
    return summed(left);
  }
  branches_[right.index].left = joined(left, branches_[right.index].left);
  return summed(right);
}

NodeId PrefixSumTree::summed(NodeId branch) {
  Branch& here = branches_[branch.index];
  here.sum = sum(here.left) + here.own + sum(here.right);
  return branch;
}

}  // namespace regraft::impl
