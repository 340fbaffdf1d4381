// Places the events and the frees of a stream program.
#include <algorithm>
#include <ranges>
#include <utility>

#include "streams/stream_program.hpp"

namespace regraft::impl::runtime {
namespace {

using Kind = StreamStep::Kind;

class Lowering {
 public:
  Lowering(const Graph& graph, bool backward)
      : graph_(graph), holds_(graph.value_capacity()), values_in_(graph.value_capacity()) {
    program_.backward = backward;
  }

  StreamProgram lower() && {
    const std::vector<NodeId> calls = read_interface();
    for (const ValueId value : program_.kept) ++holds_[value.index];
    for (const NodeId node : calls) {
      for (const UseId use : graph_.operands(node)) ++holds_[graph_.value(use).index];
    }
    for (const ValueId value : program_.inputs) define(value);
    for (const ValueId value : program_.inputs) let_go(value, {});
    for (const NodeId node : calls) add(node);
    while (!flights_.empty()) land(flights_.begin(), flights_.front().node);
    prune_events();
    return std::move(program_);
  }

 private:
  /// A transfer that the compute stream has not yet waited for.
  struct Flight {
    NodeId node;
    StreamRole role;
    std::size_t done;
    std::vector<ValueId> held;
  };

  /// Notes the inputs and the outputs, and gives the other nodes.
  std::vector<NodeId> read_interface() {
    (program_.backward ? program_.inputs : program_.kept) = saved_values(graph_);
    std::vector<NodeId> calls;
    for (const NodeId node : graph_.nodes()) {
      if (graph_.in_backward(node) != program_.backward) continue;
      const Role role = graph_.op(node).role;
      if (role == Role::param || role == Role::input) {
        program_.inputs.push_back(graph_.result(node));
      } else if (role == Role::call || role == Role::constant) {
        calls.push_back(node);
      } else {
        for (const UseId use : graph_.operands(node)) program_.kept.push_back(graph_.value(use));
      }
    }
    return calls;
  }

  void add(NodeId node) {
    for (const UseId use : graph_.operands(node)) land_before(use);
    emit({Kind::run, StreamRole::compute, node});
    for (const ValueId value : graph_.results(node)) define(value);
    if (const auto role = transfer_role(graph_.op(node))) take_off(node, *role);
    for (const UseId use : graph_.operands(node)) let_go(graph_.value(use), node);
    for (const ValueId value : graph_.results(node)) let_go(value, node);
  }

  void take_off(NodeId node, StreamRole role) {
    const std::size_t ready = program_.events++;
    Flight flight{node, role, program_.events++, {}};
    emit({Kind::record, StreamRole::compute, node, {}, ready});
    emit({Kind::wait, role, node, {}, ready});
    emit({Kind::send, role, node});
    emit({Kind::record, role, node, {}, flight.done});
    for (const ValueId value : graph_.results(node)) flight.held.push_back(value);
    for (const UseId use : graph_.operands(node)) {
      if (!graph_.op(node).traits.buffered) flight.held.push_back(graph_.value(use));
    }
    for (const ValueId value : flight.held) ++holds_[value.index];
    flights_.push_back(std::move(flight));
  }

  /// Ends the transfer that gives this operand, and any that reads what the user writes.
  void land_before(UseId use) {
    const ValueId value = graph_.value(use);
    const auto shares = [&](ValueId held) {
      return buffer_of(graph_, held) == buffer_of(graph_, value);
    };
    const auto in_the_way = [&](const Flight& flight) {
      return flight.node == graph_.definition(value) ||
             (graph_.parameter(use).kind.written && std::ranges::any_of(flight.held, shares));
    };
    for (auto found = std::ranges::find_if(flights_, in_the_way); found != flights_.end();
         found = std::ranges::find_if(flights_, in_the_way)) {
      land(found, graph_.user(use));
    }
  }

  void land(std::vector<Flight>::iterator place, NodeId cause) {
    const Flight flight = std::move(*place);
    flights_.erase(place);
    if (const ValueId own = host_side(graph_, flight.node); own && !copy_stream_owns(graph_, own)) {
      emit({Kind::block, StreamRole::compute, cause, {}, flight.done});
      awaited_[flight.role] = std::max(awaited_[flight.role], flight.done);
    } else if (flight.done > awaited_[flight.role]) {
      emit({Kind::wait, StreamRole::compute, cause, {}, flight.done});
      awaited_[flight.role] = flight.done;
    }
    retire(flight, cause);
    // A send has no result that anything could wait for, so it ends with a later transfer.
    const auto has_ended = [&](const Flight& other) {
      return other.role == flight.role && other.done < flight.done &&
             graph_.result_count(other.node) == 0;
    };
    for (const Flight& other : flights_ | std::views::filter(has_ended)) retire(other, cause);
    std::erase_if(flights_, has_ended);
  }

  void retire(const Flight& flight, NodeId cause) {
    emit({Kind::retire, StreamRole::compute, flight.node});
    for (const ValueId value : flight.held) let_go(value, cause);
  }

  /// A new value is held until its definition's step lets it go.
  void define(ValueId value) {
    ++holds_[value.index];
    ++values_in_[buffer_of(graph_, value).index];
  }

  void let_go(ValueId value, NodeId cause) {
    if (--holds_[value.index] > 0) return;
    const ValueId buffer = buffer_of(graph_, value);
    const NodeId maker = graph_.definition(buffer);
    const Operator& op = graph_.op(maker);
    const bool own = op.role == Role::call && op.traits.pure && !op.traits.persists &&
                     graph_.in_backward(maker) == program_.backward;
    const bool last = --values_in_[buffer.index] == 0;
    emit({own && last ? Kind::free : Kind::drop, StreamRole::compute, cause, value});
  }

  /// A wait for a later event of a stream makes the earlier ones needless.
  void prune_events() {
    std::vector<std::optional<std::size_t>> numbers(std::exchange(program_.events, 0));
    const auto waits = [](const StreamStep& s) {
      return s.kind == Kind::wait || s.kind == Kind::block;
    };
    for (const StreamStep& step : program_.steps) {
      if (waits(step)) numbers[step.event] = 0;
    }
    std::erase_if(program_.steps, [&](const StreamStep& step) {
      return step.kind == Kind::record && !numbers[step.event];
    });
    for (StreamStep& step : program_.steps) {
      if (step.kind == Kind::record) numbers[step.event] = program_.events++;
      if (step.kind == Kind::record || waits(step)) step.event = *numbers[step.event];
    }
  }

  void emit(StreamStep step) { program_.steps.push_back(step); }

  const Graph& graph_;
  StreamProgram program_;
  /// By value: the steps that still need it, and how many values that are held share its buffer.
  std::vector<int> holds_, values_in_;
  std::vector<Flight> flights_;
  /// The latest event of each stream that the compute stream has waited for. Event 0 is its own.
  ByRole<std::size_t> awaited_{};
};

}  // namespace

StreamProgram lower_to_streams(const Graph& graph, bool backward) {
  return Lowering(graph, backward).lower();
}

}  // namespace regraft::impl::runtime
