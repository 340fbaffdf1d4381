// Dividing tensors among ranks or over time, and putting them together again.
#include <algorithm>
#include <numeric>

#include "proof/domain.hpp"

namespace regraft::impl::proof {
namespace {

Selection shard_of(Terms& terms, const Mesh& mesh, AxisSet axes, Extent rows) {
  const std::int64_t ranks = mesh.size(axes);
  const TermId identity = terms.intern(terms.opaque("shard") << axes << rows, axes);
  return {Selection::Kind::shard, identity, axes, 0, {(rows.count + ranks - 1) / ranks}};
}

/// The axis becomes the slowest digits of the rank's own tensor.
void bring_in(Placed& value, Axis axis, Extent size) {
  const Layout& layout = value.view.layout;
  const Layout slowest =
      (layout.axes() & only(axis)) != 0 ? layout.along(axis) : Layout::repeated(size);
  value.view.layout = layout.joined({slowest, layout.along(kLocal)}).with(axis, {});
}

}  // namespace

std::optional<Placed> Domain::exact_part(Placed value, std::size_t dim, Extent blocks,
                                         Axis axis) const {
  const Extent ranks{mesh.size(only(axis))};
  const auto run = quotient(value.shape[dim], blocks * ranks);
  if (!run || ((value.divided() | value.partial) & only(axis)) != 0) return std::nullopt;
  if (value.selection && value.selection->dim == dim) return std::nullopt;
  const Extent before = product(value.shape, dim) * blocks;
  const auto after = quotient(product(value.shape), before * ranks);
  const auto runs = after ? value.view.layout.cut({before, ranks, *after}) : std::nullopt;
  if (!runs) return std::nullopt;
  value.view.layout = value.view.layout.joined({(*runs)[0], (*runs)[2]}).with(axis, (*runs)[1]);
  value.shape[dim] = blocks * *run;
  return value;
}

Placed Domain::part(Placed value, std::size_t dim, Extent blocks, AxisSet axes) {
  if (axes == 0) return value;
  const Extent ranks{mesh.size(axes)};
  Shape shape = value.own_shape();
  const auto run = quotient(shape[dim], blocks * ranks);
  if (!run)
    throw Obstacle(concat("its dimension ", dim, " does not divide among ", ranks.count, " ranks"));
  shape[dim] = blocks * *run;
  if (product(shape) == kNone) return zeros(shape);

  if (const auto stacked = stacks_.find(value.view.term);
      stacked != stacks_.end() && stacked->second.second == axes &&
      product(value.shape, dim) * blocks == kOne && value.whole() && value.view.scale == Scale() &&
      value.view.layout == Layout::dense(ranks * product(stacked->second.first.own_shape())))
    return reshape(stacked->second.first, shape);

  for (const Axis axis : members(axes)) {
    auto own = exact_part(value, dim, blocks, axis);
    if (!own) own = exact_part(local(value), dim, blocks, axis);
    value = *std::move(own);
  }
  if (value.partial != 0) value.recipe = recipe(terms.literal("part"), {&value, 1});
  return settled(std::move(value));
}

Placed Domain::stack(Placed value, AxisSet axes) {
  const Extent ranks{mesh.size(axes)};
  const AxisSet unrelated = terms.varies(value.view) | value.partial | selecting(value);
  if ((unrelated & axes) != 0) {
    Shape shape = value.own_shape();
    shape.insert(shape.begin(), ranks);
    const Placed all = leaf(Key(Form::gathered) << terms.literal("stack") << key(value) << axes,
                            depends(value) & ~axes & ~only(kMicroBatches), shape);
    if (all.view.term > kOnes) stacks_.try_emplace(all.view.term, std::move(value), axes);
    return all;
  }
  const std::vector<Axis> order = members(axes);
  for (const Axis axis : order | std::views::reverse)
    bring_in(value, axis, {mesh.size(only(axis))});
  value.shape.insert(value.shape.begin(), ranks);
  if (value.selection) ++value.selection->dim;
  if (axes != 0) value.gate = kOnes;
  return settled(std::move(value));
}

Placed Domain::shard(Placed value, AxisSet axes) {
  const Extent rows = value.own_shape().front();
  if (quotient(rows, {mesh.size(axes)})) return part(std::move(value), 0, kOne, axes);
  if (rows.symbols != 1) throw Obstacle("it pads a symbolic number of rows");
  return select(std::move(value), shard_of(terms, mesh, axes, rows));
}

Placed Domain::unshard(const Placed& value, AxisSet axes, Extent rows) {
  Shape shape = value.own_shape();
  if (shape.front() * Extent{mesh.size(axes)} == rows) {
    shape.front() = rows;
    return reshape(stack(value, axes), shape);
  }
  return unselect(value, shard_of(terms, mesh, axes, rows), rows);
}

Placed Domain::select(Placed value, const Selection& selection) {
  if (selection.kind == Selection::Kind::route && value.selection &&
      value.selection->kind == Selection::Kind::sorted && value.selection->dim == 0 &&
      ((value.view.layout.axes() & selection.axes) |
       (value.partial & terms.varies(selection.identity))) == 0) {
    // Each micro-batch has one route, so all can have one name, and their terms then add up.
    Selection both = selection;
    both.axes |= value.selection->axes;
    both.identity =
        terms.intern(terms.opaque("detour") << value.selection->identity << selection.axes,
                     selecting(value) | terms.varies(selection.identity));
    const auto known =
        detours_.try_emplace({both.identity, value.micro_batches}, selection, *value.selection);
    if (known.first->second.first == selection &&
        (terms.varies(selection.identity) & ~terms.varies(both.identity)) == 0) {
      value.selection = both;
      value.gate = kOnes;
      return value;
    }
  }
  if (value.selection || (value.divided() & selection.axes) != 0 ||
      (value.partial & terms.varies(selection.identity)) != 0)
    value = local(value);
  // Only a route takes items from other ranks.
  if (selection.kind != Selection::Kind::route && (depends(value) & selection.axes) != 0) {
    Shape shape = value.shape;
    shape[selection.dim] = selection.size;
    return leaf(terms.opaque("selected")
                    << key(value) << value.shape << selection.identity << selection.dim,
                (depends(value) | selection.axes) & ~only(kMicroBatches), shape);
  }
  value.selection = selection;
  if (selection.kind == Selection::Kind::route) value.gate = kOnes;
  return value;
}

Placed Domain::unselect(Placed value, const Selection& selection, Extent size) {
  if (value.selection && value.selection->dim == 0) {
    const auto detour = detours_.find({value.selection->identity, value.micro_batches});
    if (detour != detours_.end() && detour->second.first == selection &&
        detour->second.second.size == size) {
      value.selection = detour->second.second;
      value.gate = kOnes;
      return value;
    }
  }
  Placed like{.shape = value.own_shape(), .selection = selection};
  like.shape[selection.dim] = size;
  if (auto whole = selected_like(value, selection.dim, like)) {
    whole->selection.reset();
    if (selection.kind != Selection::Kind::loop || (terms.varies(value.gate) & selection.axes) != 0)
      whole->gate = kOnes;
    return *std::move(whole);
  }
  const AxisSet varies =
      selection.kind == Selection::Kind::route
          ? depends(value) | terms.varies(selection.identity)
          : (depends(value) | terms.varies(selection.identity)) & ~selection.axes;
  return leaf(terms.opaque("unselected")
                  << key(value) << like.shape << selection.identity << selection.dim,
              varies & ~only(kMicroBatches), like.shape);
}

Placed Domain::micro_batch(Placed value, std::size_t dim, std::int64_t index, std::int64_t count) {
  if (index < 0 || index >= count || !quotient(value.own_shape()[dim], {count}))
    throw Obstacle(concat("its dimension ", dim, " has no part ", index, " of ", count));
  if (count == 1) return value;
  if (mesh.micro_batches == 0) mesh.micro_batches = count;
  if (mesh.micro_batches != count)
    throw Obstacle("the step has micro-batches of two different counts");
  value = part(std::move(value), dim, kOne, only(kMicroBatches));
  value.micro_batches = {index};
  return settled(std::move(value));
}

std::optional<Placed> Domain::join_micro_batches(const std::vector<Placed>& parts,
                                                 std::size_t dim) {
  if (parts.empty() || std::ssize(parts) != mesh.micro_batches) return std::nullopt;
  Placed whole = parts.front();
  if ((whole.view.layout.axes() & only(kMicroBatches)) == 0 || whole.selection) return std::nullopt;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    whole.micro_batches = {static_cast<std::int64_t>(i)};
    if (!same(whole, parts[i])) return std::nullopt;
  }
  Shape shape = whole.shape;
  shape[dim] = shape[dim] * Extent{mesh.micro_batches};
  std::vector<std::size_t> order(shape.size() + 1);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), order.begin() + 1,
              order.begin() + 1 + static_cast<std::ptrdiff_t>(dim));
  return reshape(permute(stack(std::move(whole), only(kMicroBatches)), order), shape);
}

Placed Domain::total_of_loop(Placed value, const Selection& loop) {
  if (value.view.term == kZeros && value.whole()) return value;
  if ((value.partial & loop.axes) == 0) {
    return leaf(terms.opaque("looped") << key(value) << loop.identity,
                (depends(value) | terms.varies(loop.identity)) & ~loop.axes & ~only(kMicroBatches),
                value.own_shape());
  }
  value.partial &= ~loop.axes;
  if ((terms.varies(value.gate) & loop.axes) != 0) value.gate = kOnes;
  return settled(std::move(value));
}

}  // namespace regraft::impl::proof
