// Which rows go to which experts, as one rank sees it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace regraft::impl::runtime {

/// Each rank has sorted its rows by expert, and holds an equal run of the experts. Rows arrive
/// rank by rank, and are computed expert by expert.
class Route {
 public:
  using Rows = std::vector<std::int64_t>;

  /// `ends` has a row for each rank, with the end of its rows for each expert. Any numbers give a
  /// route on which all ranks agree: an end that lies before the last one closes an empty group.
  Route(const at::Tensor& ends, int ranks, int rank);

  /// For each rank, the rows that go to its experts, and its rows for this rank's.
  Rows leaving() const;
  Rows arriving() const;
  /// Where the rows of each of this rank's experts end.
  Rows own_ends() const;

  /// The pieces that put the rows for this rank's experts from the one order into the other.
  std::vector<at::Tensor> by_expert(const at::Tensor& by_rank) const;
  std::vector<at::Tensor> by_rank(const at::Tensor& by_expert) const;

 private:
  /// The rows that one rank has for expert number `expert` of another.
  std::int64_t count(std::int64_t from, std::int64_t to, std::int64_t expert) const {
    return counts_[(((from * ranks_) + to) * held_) + expert];
  }
  /// The rows for each of this rank's experts, rank by rank.
  Rows runs() const;

  std::int64_t ranks_, rank_, held_ = 0;
  Rows counts_;
};

}  // namespace regraft::impl::runtime
