// Says which collectives a graph runs, and for which parameters, in words that all ranks share.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/graph.hpp"

namespace regraft::impl::runtime {

/// Of one direction, with a phrase for each collective, and for what experts compute for other
/// ranks.
struct Fingerprint {
  std::vector<std::string> phrases;
  /// For each collective on weights or gradients, the node's place in the graph and whether it
  /// reduces.
  std::vector<std::pair<std::size_t, bool>> collectives;
  /// Those that only the ranks which share a batch run together.
  std::vector<std::string> on_activations;
  /// Whether the phrases tell all that is sent, so that a rank with another batch can join in.
  bool has_fixed_sizes = true;
};

/// `label` tells this model from others.
Fingerprint fingerprint(const Graph& graph, bool backward, std::string_view label);

}  // namespace regraft::impl::runtime
