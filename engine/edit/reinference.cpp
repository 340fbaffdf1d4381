#include "edit/reinference.hpp"

#include <algorithm>
#include <map>

#include "analysis/shapes.hpp"
#include "edit/refusal.hpp"
#include "ir/partial_types.hpp"
#include "ir/verifier.hpp"

namespace regraft::impl {
namespace {

/// Keeps the cost of a firing from growing with the graph.
constexpr std::size_t kFarthestReach = 1000;  // nodes

bool provably_same_strides(const Term& before, const Term& after) {
  if (!before.is<TensorType>() || !after.is<TensorType>()) return true;
  const List& shape = after.as<TensorType>().shape;
  const auto steps = [&shape](const Term& type) {
    const Term& recorded = type.as<TensorType>().strides;
    return recorded.is<None>() ? Term(contiguous_strides(shape)) : recorded;
  };
  return steps(before).is<List>() && steps(after).is<List>() &&
         same_strides(shape, steps(before).as<List>(), steps(after).as<List>());
}

class Reinference {
 public:
  Reinference(Workspace& workspace, const Journal& journal,
              const std::function<void(ValueId, const Term&)>& set_type)
      : workspace_(workspace), journal_(journal), set_type_(set_type) {}

  void add(Disturbance disturbance) {
    workspace_.work_limit.spend(1);
    const NodeId user = graph_.user(disturbance.use);
    if (journal_.is_doomed(user)) return;
    const auto [entry, is_new] = pending_.try_emplace(user, disturbance);
    if (!is_new && disturbance.of_type) entry->second = disturbance;
  }

  void run() {
    for (std::size_t visited = 0; !pending_.empty(); ++visited) {
      const auto [node, cause] = *pending_.begin();
      pending_.erase(pending_.begin());
      if (visited == kFarthestReach)
        refuse(change(cause), ", and that would reach over ", kFarthestReach, " nodes");
      if (graph_.op(node).role == Role::call) {
        visit(node, cause);
      } else if (cause.of_type || (recorded_ && graph_.op(node).role == Role::output)) {
        refuse(change(cause), ", and the caller sees that");
      }
    }
  }

 private:
  struct InOrder {
    const Graph* graph;
    bool operator()(NodeId a, NodeId b) const { return graph->precedes(a, b); }
  };

  std::string change(Disturbance cause) const {
    const ValueId value = graph_.value(cause.use);
    // A replacement has no name yet.
    const std::string name = describe(graph_, graph_.definition(value_before(cause.use)));
    if (cause.of_type)
      return concat("the type of ", name, " would become ", to_string(graph_.type(value)));
    const Term steps = typing_.strides(value);
    return concat("the strides of ", name,
                  steps.is<List>() ? " would become " + to_string(steps) : " may change");
  }

  [[noreturn]] void resist(NodeId node, Disturbance cause) const {
    refuse(change(cause), ", and ", describe(graph_, node), " depends on ",
           cause.of_type ? "it" : "them");
  }

  void visit(NodeId node, Disturbance cause) {
    const Operator& op = graph_.op(node);
    if (!can_adapt(node)) resist(node, cause);
    if (!cause.of_type && !op.traits.strided && !typing_.strides_may_follow(op)) return;
    const auto types = types_now(node, cause.of_type);
    if (!types || types->size() != graph_.result_count(node)) resist(node, cause);
    for (const ValueId result : graph_.results(node)) {
      const Term before = graph_.type(result);
      const Term& after = (*types)[graph_.result_index(result)];
      if (before.is<None>()) continue;
      const bool of_type = !compatible(before, after);
      if (!of_type && !strides_differ(result, before, after)) continue;
      // Where an operator draws numbers, the layout decides which element gets which.
      if (op.has_effects()) resist(node, cause);
      if (of_type) types_before_.try_emplace(result.index, before);
      if (of_type || (recorded_ && after != before)) set_type_(result, after);
      for (const UseId use : graph_.uses(result)) add({use, of_type});
    }
  }

  /// In a graph that records strides, any operator may rely on them, unless it is known not to.
  bool can_adapt(NodeId node) const {
    const Operator& op = graph_.op(node);
    const auto may_copy_what_is_written = [&](ValueId result) {
      return may_copy(op) && !workspace_.aliasing.writes(result).empty();
    };
    if (typing_.sees_storage(op) ||
        std::ranges::any_of(graph_.results(node), may_copy_what_is_written)) {
      return false;
    }
    return !recorded_ || (!op.mutates() && !op.traits.async && !op.traits.waits &&
                          std::ranges::none_of(graph_.arguments(node), &Term::is<GraphName>) &&
                          (typing_.tells_strides(op) || (op.standard && op.removable())));
  }

  std::optional<List> types_now(NodeId node, bool of_type) const try {
    const Operator& op = graph_.op(node);
    const List arguments = graph_.arguments(node);
    if (of_type) {
      if (op.mutates() || verify_signature(graph_, node, *workspace_.module.dialects))
        return std::nullopt;
      if (mixes_dtypes(node) && !typing_.from_dialect(op, arguments)) return std::nullopt;
      return typing_.infer(op, arguments, nullptr);
    }
    List types;
    for (const ValueId result : graph_.results(node)) types.push_back(graph_.type(result));
    return typing_.with_strides(op, arguments, std::move(types));
  } catch (const Refusal&) {
    return std::nullopt;
  }

  /// Whether two operands that had one dtype now differ. Many kernels reject that though their
  /// host's inference lets it pass.
  bool mixes_dtypes(NodeId node) const {
    std::map<std::string, std::string> became;
    return std::ranges::any_of(graph_.operands(node), [&](UseId use) {
      const Term before = type_before(use);
      const auto* was = before.get<TensorType>();
      const auto* is = graph_.type(graph_.value(use)).get<TensorType>();
      return was != nullptr && is != nullptr &&
             became.try_emplace(was->dtype, is->dtype).first->second != is->dtype;
    });
  }

  Term type_before(UseId use) const {
    const ValueId value = value_before(use);
    const auto found = types_before_.find(value.index);
    return found != types_before_.end() ? found->second : graph_.type(value);
  }

  ValueId value_before(UseId use) const {
    const auto turned =
        std::ranges::find(journal_.redirected, use, &Journal::Change<UseId, ValueId>::subject);
    return turned != journal_.redirected.end() ? turned->before : graph_.value(use);
  }

  /// Where they are not recorded, they count only if something below depends on them.
  bool strides_differ(ValueId result, const Term& before, const Term& after) const {
    if (recorded_) return !provably_same_strides(before, after);
    const auto uses = graph_.uses(result);
    return bool(workspace_.stride_reach.consumer(std::vector(uses.begin(), uses.end())));
  }

  Workspace& workspace_;
  const Journal& journal_;
  const std::function<void(ValueId, const Term&)>& set_type_;
  const Graph& graph_ = workspace_.graph;
  Typing& typing_ = workspace_.typing;
  bool recorded_ = graph_.header().exact_strides;
  std::map<NodeId, Disturbance, InOrder> pending_{InOrder{&graph_}};
  std::map<std::uint32_t, Term> types_before_;
};

}  // namespace

void infer_again(Workspace& workspace, const Journal& journal,
                 std::span<const Disturbance> disturbances,
                 const std::function<void(ValueId, const Term&)>& set_type) {
  Reinference reinference(workspace, journal, set_type);
  for (const Disturbance disturbance : disturbances) reinference.add(disturbance);
  reinference.run();
}

}  // namespace regraft::impl
