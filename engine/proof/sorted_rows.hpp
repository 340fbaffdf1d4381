// Micro-batches that each sort their own rows, as a mixture of experts does.
//
// No value between the sort and its reverse is a part of the whole batch's. But a micro-batch's
// sorted rows are a selection of the batch's, and its indices and counts stand for the batch's. So
// a call on them is lifted to the call on the whole batch, and its results are lowered again.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <optional>
#include <string>
#include <vector>

#include "proof/domain.hpp"

namespace regraft::impl::proof {

/// How a micro-batch's value is related to the batch's.
enum class Relation : std::uint8_t {
  whole,    // it is the same
  part,     // it has its own run of the rows
  keys,     // the same, for what is being sorted
  rows,     // it has its own rows, in its own sorted order
  places,   // for each of those, where it lay
  sources,  // the same, divided by a number
  ranks,    // for each row, where it lies once sorted
  counts,   // of the groups of equal keys
  ends,     // of those groups
  term,     // the micro-batches' values add up to it
  none,
};

class SortedRows {
 public:
  struct Lifted {
    std::vector<Placed> operands = {};
    std::optional<Selection> order = {};
    std::vector<std::int64_t> micro_batches = {};
    /// How many unsorted rows the indices among the operands point into.
    std::optional<Extent> length = {};
  };

  explicit SortedRows(Domain& domain) : domain_(domain) {}

  /// Nothing unless the operands are so related to the batch's, all in one micro-batch and by one
  /// sort.
  std::optional<Lifted> lift(TermId function, const std::vector<Placed>& operands,
                             const std::vector<Relation>& relations);
  /// The batch's shape for a micro-batch's.
  Shape lift(Shape shape, Relation relation) const;
  /// `divisor` is that of sources.
  std::optional<Placed> lower(Placed whole, Relation relation, Extent divisor, const Lifted& call,
                              TermId function);

 private:
  struct Counterpart {
    Relation relation;
    Placed whole;
    Lifted origin;
  };

  std::optional<Placed> lift(const Placed& value, Relation relation, Lifted& call) const;

  Domain& domain_;
  /// By the term that a micro-batch has for itself.
  boost::unordered_flat_map<TermId, Counterpart> counterparts_;
};

}  // namespace regraft::impl::proof
