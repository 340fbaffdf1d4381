// What every rank holds for one value of a graph.
#pragma once

#include <optional>
#include <vector>

#include "proof/terms.hpp"

namespace regraft::impl::proof {

/// Items of one dimension that no digit can describe, as the ranks have unequal numbers of them.
struct Selection {
  enum class Kind : std::uint8_t {
    shard,   // equal runs of rows, of which the last are padded
    loop,    // equal runs, of which the last may be shorter
    route,   // any of the rows of all ranks, each on exactly one
    sorted,  // those of a micro-batch, in its own sorted order
  };

  Kind kind;
  /// Equal for equal selections.
  TermId identity;
  AxisSet axes;
  std::size_t dim;
  /// What the dimension's size is in the graph.
  Extent size;

  friend bool operator==(const Selection&, const Selection&) = default;
};

/// Along the axes `partial`, it is the sum of the ranks' tensors that equals the view, and the view
/// does not depend on those axes.
struct Placed {
  View view;
  /// With all the items of the selected dimension.
  Shape shape = {};
  std::optional<Selection> selection = {};
  AxisSet partial = 0;
  /// How the partial terms were made: with equal views and equal recipes, they are equal too.
  TermId recipe = 0;
  /// If the view depends on the micro-batch, the one that this is. If it is partial along them, all
  /// whose terms it adds up, in order.
  std::vector<std::int64_t> micro_batches = {};
  /// A scalar that is 1, or else is 0 on a rank whose tensor is all zeros. `kOnes` says nothing.
  TermId gate = kOnes;

  /// The shape in the graph.
  Shape own_shape() const {
    Shape own = shape;
    if (selection) own[selection->dim] = selection->size;
    return own;
  }
  /// The axes along which the ranks hold parts of it.
  AxisSet divided() const { return view.layout.axes() | (selection ? selection->axes : 0); }
  bool whole() const { return divided() == 0 && partial == 0; }
};

/// Whether both are certainly equal on every rank.
inline bool same(const Placed& a, const Placed& b) {
  return a.view == b.view && a.shape == b.shape && a.selection == b.selection &&
         a.partial == b.partial && a.recipe == b.recipe && a.micro_batches == b.micro_batches;
}

}  // namespace regraft::impl::proof
