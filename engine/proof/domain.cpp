#include "proof/domain.hpp"

#include <algorithm>

namespace regraft::impl::proof {

Placed settled(Placed value) {
  if (product(value.own_shape()) == kNone) return Domain::zeros(value.own_shape());
  value.view = settled(std::move(value.view));
  if (value.partial == 0) value.recipe = 0;
  if (((value.partial | value.divided()) & only(kMicroBatches)) == 0) value.micro_batches.clear();
  return value;
}

Placed Domain::leaf(const Key& key, AxisSet varies, const Shape& shape) {
  for (const Extent size : shape) varies |= symbols.varies(size);
  const TermId term = terms.intern(Key(key) << product(shape), varies);
  return settled(Placed{{{}, term, Layout::dense(product(shape))}, shape});
}

Placed Domain::number(Extent size) {
  if (size == kNone) return zeros({});
  Scale scale = terms.scale(size.count);
  for (const std::uint64_t prime : symbols.factors(size))
    scale =
        scale * Scale::of(terms.intern(Key(Form::constant) << prime, symbols.varies({1, prime})));
  return {{scale}};
}

Placed Domain::number(double number) {
  return number == 0 ? zeros({}) : Placed{{terms.scale(number)}};
}

Placed Domain::zeros(const Shape& shape) {
  return {{{}, kZeros, Layout::repeated(product(shape))}, shape};
}

Key Domain::key(const Placed& value) const {
  Key key(Form::opaque);
  key << value.view << value.partial << value.recipe << value.micro_batches.size();
  for (const std::int64_t index : value.micro_batches) key << index;
  if (value.selection) key << value.selection->identity << value.selection->dim << value.shape;
  return key;
}

AxisSet Domain::depends(const Placed& value) const {
  return terms.varies(value.view) | value.view.layout.axes() | selecting(value) | value.partial;
}

AxisSet Domain::selecting(const Placed& value) const {
  return value.selection ? terms.varies(value.selection->identity) : 0;
}

Placed Domain::local(const Placed& value) {
  if (value.whole() && value.view.layout == Layout::dense(product(value.shape))) return value;
  // The scale of a partial or a routed value is not a factor of the rank's own tensor.
  const bool factored = value.partial == 0 && !value.selection;
  Placed inner = value;
  if (factored) inner.view.scale = {};
  Placed result = leaf(terms.opaque("local") << key(inner), depends(inner) & ~only(kMicroBatches),
                       value.own_shape());
  if (factored) result.view.scale = result.view.scale * value.view.scale;
  result.gate = value.gate;
  return settled(std::move(result));
}

Placed Domain::reshape(Placed value, const Shape& shape) {
  const Shape before = value.own_shape();
  if (before == shape) return value;
  if (product(before) != product(shape)) {
    if (product(before).symbols == 1 && product(shape).symbols == 1)
      throw Obstacle("it changes the number of elements");
    // Sums of symbols can have one product in two spellings.
    return leaf(terms.opaque("reshaped") << key(value), depends(value) & ~only(kMicroBatches),
                shape);
  }
  value.shape = [&] {
    Shape after = shape;
    if (!value.selection) return after;
    Selection& selection = *value.selection;
    for (std::size_t d = 0; d < shape.size(); ++d) {
      if (shape[d] != selection.size || product(shape, d) != product(before, selection.dim))
        continue;
      after[d] = value.shape[std::exchange(selection.dim, d)];
      return after;
    }
    value = local(value);
    return after;
  }();
  return value;
}

Placed Domain::permute(Placed value, const std::vector<std::size_t>& order) {
  Shape shape;
  for (const std::size_t d : order) shape.push_back(value.own_shape()[d]);
  if (product(shape) == kNone) return zeros(shape);
  auto runs = value.view.layout.cut(value.shape);
  if (!runs) {
    value = local(value);
    runs = value.view.layout.cut(value.shape);
  }
  std::vector<Layout> moved;
  for (std::size_t d = 0; d < order.size(); ++d) {
    moved.push_back((*runs)[order[d]]);
    shape[d] = value.shape[order[d]];
  }
  if (value.selection)
    value.selection->dim =
        static_cast<std::size_t>(std::ranges::find(order, value.selection->dim) - order.begin());
  // The terms can differ where their sum does not.
  if (value.partial != 0 && !std::ranges::is_sorted(order)) {
    Key step = terms.opaque("permuted") << value.recipe << value.shape;
    for (const std::size_t d : order) step << d;
    value.recipe = terms.intern(step, 0);
  }
  value.view.layout = value.view.layout.joined(moved);
  value.shape = std::move(shape);
  return value;
}

Placed Domain::expand(Placed value, const Shape& shape) {
  Shape own = value.own_shape();
  if (own == shape) return value;
  if (own.size() > shape.size()) throw Obstacle("its operands do not broadcast");
  if (product(shape) == kNone) return zeros(shape);
  own.insert(own.begin(), shape.size() - own.size(), kOne);
  value = reshape(std::move(value), own);
  if (own == shape) return value;
  auto runs = value.view.layout.cut(value.shape);
  if (!runs || (value.selection && own[value.selection->dim] != shape[value.selection->dim])) {
    value = local(value);
    runs = value.view.layout.cut(value.shape);
  }
  if (value.partial != 0)
    value.recipe = terms.intern(terms.opaque("expanded") << value.recipe << own << shape, 0);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (own[d] == shape[d]) continue;
    if (own[d] != kOne || !runs) throw Obstacle("its operands do not broadcast");
    (*runs)[d] = Layout::repeated(shape[d]);
    value.shape[d] = shape[d];
  }
  value.view.layout = value.view.layout.joined(*runs);
  return value;
}

std::optional<Placed> Domain::selected_like(Placed value, std::size_t dim,
                                            const Placed& like) const {
  Selection selection = *like.selection;
  const Extent size = like.shape[std::exchange(selection.dim, dim)];
  if (value.selection) {
    if (*value.selection != selection || value.shape[dim] != size) return std::nullopt;
    return value;
  }
  auto runs = value.view.layout.cut(value.shape);
  if (!runs || !(*runs)[dim].constant() || value.shape[dim] != selection.size ||
      (depends(value) & selection.axes) != 0 || (value.partial & selecting(like)) != 0)
    return std::nullopt;
  (*runs)[dim] = Layout::repeated(size);
  value.view.layout = value.view.layout.joined(*runs);
  value.shape[dim] = size;
  value.selection = selection;
  return value;
}

}  // namespace regraft::impl::proof
