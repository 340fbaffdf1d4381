// The operations that meanings are made of, on what the ranks hold.
//
// Each is true of every rank's tensor. Where none of its laws applies, an operation falls back on
// `local`, which is always true and forgets how the ranks' tensors fit together. So a proof never
// stops half-way: it ends with a term that the original does not have.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <map>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "proof/algebra.hpp"
#include "proof/placement.hpp"

namespace regraft::impl::proof {

/// A node that cannot run as it stands, or that cannot be followed at all.
struct Obstacle : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The operands, by their indices, in which a function is linear when they are taken together. It
/// may have several such groups, as a product has.
using Linearity = std::vector<std::vector<std::size_t>>;

class Domain {
 public:
  Mesh mesh;
  Symbols symbols;
  Terms terms;

  Domain() = default;
  Domain(const Domain&) = delete;
  Domain& operator=(const Domain&) = delete;

  // Values. (domain.cpp)

  /// A term of its own, with the elements in order.
  Placed leaf(const Key& key, AxisSet varies, const Shape& shape);
  Placed number(Extent size);
  Placed number(double number);
  static Placed zeros(const Shape& shape);
  /// The value as a dense term that each rank has for itself.
  Placed local(const Placed& value);
  /// It stands for the tensor that each rank holds.
  Key key(const Placed& value) const;
  /// The axes along which the ranks' tensors may differ.
  AxisSet depends(const Placed& value) const;
  /// Those along which the ranks may have selected different items.
  AxisSet selecting(const Placed& value) const;

  // Views, whose shapes are as the graph has them. (domain.cpp)

  Placed reshape(Placed value, const Shape& shape);
  Placed permute(Placed value, const std::vector<std::size_t>& order);
  Placed expand(Placed value, const Shape& shape);
  /// As `like` is along its selected dimension, if the value is the same all along `dim`.
  std::optional<Placed> selected_like(Placed value, std::size_t dim, const Placed& like) const;

  // Arithmetic, which broadcasts. (arithmetic.cpp)

  Placed plus(std::vector<Placed> addends);
  Placed times(std::vector<Placed> factors);
  Placed over(const Placed& dividend, const Placed& divisor);
  Placed elementwise(TermId function, std::vector<Placed> operands, const Linearity& linearity);
  /// The scalar that is 0 if all of the mask is true, and else 1.
  TermId gate(const Placed& mask);
  /// What a function's results inherit from its operands: all but the term, the layout and the
  /// shape. It takes the scales off the linear operands. Gives nothing if the partial operands'
  /// terms cannot pass.
  std::optional<Placed> inherited(TermId function, std::vector<Placed>& operands,
                                  const Linearity& linearity);

  /// Names the partial terms that a step makes of these operands, whichever micro-batch they are
  /// of.
  TermId recipe(TermId step, std::span<const Placed> operands);

  // Between ranks. (collectives.cpp, and `total` in arithmetic.cpp)

  /// The dimension is `blocks` runs, and each rank takes its part of each.
  Placed part(Placed value, std::size_t dim, Extent blocks, AxisSet axes);
  /// The same along one axis, if that has a layout.
  std::optional<Placed> exact_part(Placed value, std::size_t dim, Extent blocks, Axis axis) const;
  /// All ranks' tensors, along a new first dimension.
  Placed stack(Placed value, AxisSet axes);
  Placed total(Placed value, AxisSet axes);
  /// The rank's run of the rows, padded to the length of the first.
  Placed shard(Placed value, AxisSet axes);
  /// The ranks' rows one after another, as far as `rows`.
  Placed unshard(const Placed& value, AxisSet axes, Extent rows);
  Placed select(Placed value, const Selection& selection);
  /// The reverse, for a dimension of that size.
  Placed unselect(Placed value, const Selection& selection, Extent size);

  // In time. (collectives.cpp)

  Placed micro_batch(Placed value, std::size_t dim, std::int64_t index, std::int64_t count);
  /// The whole, if these are all of its micro-batches along `dim`, in order.
  std::optional<Placed> join_micro_batches(const std::vector<Placed>& parts, std::size_t dim);
  /// The sum over the runs of a loop.
  Placed total_of_loop(Placed value, const Selection& loop);

 private:
  Placed multiply(std::vector<Placed> operands, const std::vector<std::int64_t>& exponents);
  std::optional<Placed> try_plus(std::vector<Placed> addends);
  std::optional<Placed> accumulate(const std::vector<Placed>& addends) const;
  /// Gives all one shape and one selection.
  bool broadcast(std::vector<Placed>& operands);
  /// Calls `attempt` with the operands, and if that gives nothing, with their local forms.
  Placed or_locally(std::vector<Placed> operands, const auto& attempt);

  Algebra algebra_{terms};
  /// The tensors that were stacked although they are no parts of one, and along which axes.
  boost::unordered_flat_map<TermId, std::pair<Placed, AxisSet>> stacks_;
  /// For a route that a micro-batch's sorted rows have taken: its own selection, and theirs.
  std::map<std::pair<TermId, std::vector<std::int64_t>>, std::pair<Selection, Selection>> detours_;
};

/// Brings the fields into line after the view or the partial axes have changed.
Placed settled(Placed value);

}  // namespace regraft::impl::proof
