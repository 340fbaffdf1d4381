// One direction of a graph as the steps that the host hands to the streams.
//
// A transfer is a collective or a copy. Its node runs on the compute stream, where it takes its
// buffers and packs them. Then it is sent on a stream of its own, and all that it touches stays
// alive until the compute stream has waited for it. So every buffer is allocated and freed on one
// stream, after every other stream's use: all that PyTorch's caching allocator needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "streams/stream_role.hpp"

namespace regraft::impl::runtime {

struct StreamStep {
  enum class Kind : std::uint8_t {
    run,
    /// Carries out the transfer that the node has prepared.
    send,
    record,
    wait,
    /// The host itself waits for the event, as it may touch memory that a GPU copies.
    block,
    /// Frees the transfer's own buffers.
    retire,
    /// Lets go of the value, whose memory something else may still hold.
    drop,
    /// Lets go of the last value in a buffer that the graph made.
    free,
  };

  Kind kind;
  StreamRole role;
  /// What the step is for, if any node.
  NodeId node = {};
  ValueId value = {};
  std::size_t event = 0;
};

struct StreamProgram {
  bool backward = false;
  /// For backward, first the values that it takes over.
  std::vector<ValueId> inputs;
  std::vector<StreamStep> steps;
  /// What the caller gets, with what forward hands over.
  std::vector<ValueId> kept;
  std::size_t events = 0;
};

/// The stream that the operator's transfer takes, if it starts one.
std::optional<StreamRole> transfer_role(const Operator& op);

/// The value that owns the storage of this one, as far as signatures tell.
ValueId buffer_of(const Graph& graph, ValueId value);

/// The operand or the result of a copy between a GPU and the host that is the host's.
ValueId host_side(const Graph& graph, NodeId node);

/// Whether a copy from a GPU fills the value's buffer, and only copies to a GPU read it.
bool copy_stream_owns(const Graph& graph, ValueId value);

/// The values that forward defines and backward uses.
std::vector<ValueId> saved_values(const Graph& graph);

/// It holds no event that could be left out.
StreamProgram lower_to_streams(const Graph& graph, bool backward);

std::string to_string(const Graph& graph, const StreamStep& step);
std::string to_string(const Graph& graph, const StreamProgram& program);

}  // namespace regraft::impl::runtime
