#include "proof/sorted_rows.hpp"

namespace regraft::impl::proof {
namespace {

constexpr AxisSet kOfMicroBatches = only(kMicroBatches);

/// Whether the batch's value has the rows of all micro-batches.
bool has_rows(Relation relation) {
  using enum Relation;
  return relation != whole && relation != counts && relation != ends && relation != term;
}

/// Takes the value unless another is known.
template <class T>
bool agree(std::optional<T>& known, const std::optional<T>& value) {
  if (!known) known = value;
  return !value || known == value;
}

bool agree(std::vector<std::int64_t>& known, const std::vector<std::int64_t>& value) {
  if (known.empty()) known = value;
  return value.empty() || known == value;
}

}  // namespace

Shape SortedRows::lift(Shape shape, Relation relation) const {
  if (!shape.empty() && has_rows(relation))
    shape.front() = shape.front() * Extent{domain_.mesh.micro_batches};
  return shape;
}

std::optional<Placed> SortedRows::lift(const Placed& value, Relation relation, Lifted& call) const {
  if (relation == Relation::whole)
    return (domain_.depends(value) & kOfMicroBatches) == 0 ? std::optional(value) : std::nullopt;
  if (value.shape.empty() || (value.partial & kOfMicroBatches) != 0 ||
      !agree(call.micro_batches, value.micro_batches))
    return std::nullopt;
  const Shape shape = lift(value.own_shape(), relation);
  if (relation == Relation::part || relation == Relation::keys) {
    if (value.selection) return std::nullopt;
    return domain_.reshape(domain_.stack(value, only(kMicroBatches)), shape);
  }
  if (relation == Relation::rows) {
    if (value.view.term == kZeros && value.whole()) return Domain::zeros(shape);
    if (!value.selection || value.selection->kind != Selection::Kind::sorted ||
        value.selection->dim != 0 || !agree(call.order, value.selection))
      return std::nullopt;
    Placed all = value;
    all.selection.reset();
    return settled(std::move(all));
  }
  const auto found = counterparts_.find(value.view.term);
  if (found == counterparts_.end() || found->second.relation != relation) return std::nullopt;
  const auto& [known, whole, origin] = found->second;
  const bool intact =
      value.whole() && value.view == View{{}, value.view.term, Layout::dense(product(value.shape))};
  if (!intact || whole.shape != shape || !agree(call.order, origin.order) ||
      !agree(call.micro_batches, origin.micro_batches) || !agree(call.length, origin.length))
    return std::nullopt;
  return whole;
}

std::optional<SortedRows::Lifted> SortedRows::lift(TermId function,
                                                   const std::vector<Placed>& operands,
                                                   const std::vector<Relation>& relations) {
  if (domain_.mesh.micro_batches == 0) return std::nullopt;
  Lifted call;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    auto whole = lift(operands[i], relations[i], call);
    if (!whole) return std::nullopt;
    if (relations[i] == Relation::keys) {
      const Key key = domain_.terms.opaque("sorted") << function << domain_.key(*whole);
      const TermId identity = domain_.terms.intern(key, domain_.depends(*whole) | kOfMicroBatches);
      call.length = operands[i].shape.front();
      call.order = {Selection::Kind::sorted, identity, kOfMicroBatches, 0, *call.length};
    }
    call.operands.push_back(*std::move(whole));
  }
  if (!call.order || call.micro_batches.size() != 1) return std::nullopt;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    // The terms of different ranks must lie in one order.
    if ((operands[i].partial & domain_.terms.varies(call.order->identity)) != 0)
      return std::nullopt;
    if (relations[i] == Relation::part && call.length != operands[i].shape.front())
      return std::nullopt;
    if (relations[i] == Relation::rows && call.order->size != operands[i].own_shape().front())
      return std::nullopt;
  }
  return call;
}

std::optional<Placed> SortedRows::lower(Placed whole, Relation relation, Extent divisor,
                                        const Lifted& call, TermId function) {
  const Extent count{domain_.mesh.micro_batches};
  const AxisSet varies = domain_.terms.varies(call.order->identity);
  if (whole.selection || (whole.partial & varies) != 0) return std::nullopt;
  if (relation == Relation::term) {
    const Key step = domain_.terms.opaque("sorted term") << function << call.order->identity;
    whole.recipe = domain_.recipe(domain_.terms.intern(step, 0), call.operands);
    whole.partial |= kOfMicroBatches;
    whole.micro_batches = call.micro_batches;
    return whole;
  }
  if (whole.shape.empty()) return std::nullopt;
  if (relation == Relation::part) {
    if (quotient(whole.shape.front(), count) != call.length) return std::nullopt;
    return domain_.micro_batch(std::move(whole), 0, call.micro_batches.front(), count.count);
  }
  if (relation == Relation::rows) {
    if (whole.shape.front() != call.order->size * count) return std::nullopt;
    whole.selection = call.order;
    whole.micro_batches = call.micro_batches;
    return whole;
  }

  Lifted origin{{}, call.order, call.micro_batches, call.length};
  if (relation == Relation::sources)
    origin.length = call.length ? quotient(*call.length, divisor) : std::nullopt;
  if (relation == Relation::sources && !origin.length) return std::nullopt;
  Shape shape = whole.shape;
  if (has_rows(relation)) {
    const auto rows = quotient(shape.front(), count);
    if (!rows) return std::nullopt;
    shape.front() = *rows;
  }
  Key key = Key(Form::gathered) << domain_.terms.literal("sorted") << static_cast<int>(relation)
                                << domain_.key(whole);
  key << call.order->identity << call.micro_batches.front();
  Placed own = domain_.leaf(key, (domain_.depends(whole) | varies) & ~kOfMicroBatches, shape);
  if (own.view.term > kOnes)
    counterparts_.try_emplace(own.view.term, relation, std::move(whole), std::move(origin));
  return own;
}

}  // namespace regraft::impl::proof
