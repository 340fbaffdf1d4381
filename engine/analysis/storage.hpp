// Which values share storage, and what happens to that storage.
//
// Sharing follows the alias labels in operators' signatures. Distinct parameters and inputs are
// taken to be distinct storage. The queries keep no state, so they are right after every edit.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace regraft {

/// The value that may own the storage of `value`.
ValueId base(const Graph& graph, ValueId value);

/// Whether both certainly share storage. An operator that only sometimes copies breaks the chain.
bool same_storage(const Graph& graph, ValueId a, ValueId b);

/// All values that may share the storage of `value`, itself included, in execution order.
std::vector<ValueId> aliases(const Graph& graph, ValueId value);

/// The uses of all those values, in no particular order.
std::vector<UseId> storage_uses(const Graph& graph, ValueId value);

/// Whether the storage came from the caller, as a parameter, an input or a constant.
bool external(const Graph& graph, ValueId value);

/// Whether the storage goes to the caller, as an output or a gradient.
bool escapes(const Graph& graph, ValueId value);

/// The nodes that write the storage, in no particular order.
std::vector<NodeId> writers(const Graph& graph, ValueId value);

}  // namespace regraft
