// What must hold of the ends of one graph: its outputs, its gradients, and all else that it
// changes.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "proof/follower.hpp"

namespace regraft::impl::proof {

struct Failure {
  /// What may differ, as in "the gradient of w". Empty if the step cannot be followed to its end.
  std::string subject;
  Doubt doubt;
  bool in_original = false;
};

/// The content of a parameter or an input, as a rank of that program holds it. Nothing for a
/// parameter of another stage.
std::optional<Placed> as_placed(Follower& program, ValueId source, const Placed& whole,
                                bool sharded = true);

/// How messages name a parameter or an input.
std::string source_name(const Graph& graph, ValueId source);

class Claims {
 public:
  /// `averaged` says whether a parameter's gradient must be the mean over the batches. Otherwise it
  /// may also be the rank's own.
  Claims(Proof& proof, Follower& original, bool averaged);

  /// The one with the earliest doubt, if any fails.
  std::optional<Failure> check(std::deque<Follower>& stages);

 private:
  Placed mean(const Placed& value, AxisSet axes);
  void check_outputs(Follower& stage);
  void check_gradient(std::deque<Follower>& stages, ValueId source);
  void check_deferred(Follower& stage);
  void check_changes(std::deque<Follower>& stages);
  void fail(std::string subject, Follower& stage, NodeId end, const Traced& found,
            const Placed& wanted, const std::string& likeness = {});
  void fail(std::string subject, Doubt doubt);
  /// How a wrong gradient is related to the right one, if it only lacks a mean.
  std::string missing_mean(Follower& stage, ValueId parameter, const Placed& found);

  Proof& proof_;
  Domain& domain_;
  Follower& original_;
  bool averaged_;
  std::optional<Failure> failure_;
};

}  // namespace regraft::impl::proof
