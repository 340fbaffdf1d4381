#include "proof/calls.hpp"

#include <algorithm>

namespace regraft::impl::proof {
namespace {

std::vector<TermId> lookup_key(const Invocation& call) {
  std::vector<TermId> key{call.head};
  for (const Placed& operand : call.operands) key.push_back(operand.view.term);
  return key;
}

/// The labels of one argument or one result, or null.
const List* labels_of(const Term& axes, std::size_t side, std::size_t index) {
  const auto* sides = axes.get<List>();
  const auto* all = sides != nullptr && side < sides->size() ? (*sides)[side].get<List>() : nullptr;
  return all != nullptr && index < all->size() ? (*all)[index].get<List>() : nullptr;
}

std::optional<std::size_t> dimension_of(const Term& label, const List* labels, std::size_t rank) {
  if (labels == nullptr) return std::nullopt;
  const auto dim = static_cast<std::size_t>(std::ranges::find(*labels, label) - labels->begin());
  return dim < std::min(rank, labels->size()) ? std::optional(dim) : std::nullopt;
}

/// How one call divides the dimensions of another, by their labels.
class Division {
 public:
  explicit Division(Domain& domain) : domain_(domain) {}

  /// Reads from one operand what earlier ones have not shown. It only guesses: `part_of` checks.
  bool learn(const Placed& part, const Placed& whole, const List* labels) {
    for (const Axis axis : members(part.view.layout.axes() & ~axes_)) {
      if (!locate(axis, part.view.layout.along(axis), whole, labels)) return false;
    }
    if (!part.selection || selected_) return true;
    selected_ = &part;
    return usable(labels, part.selection->dim, selected_label_);
  }

  /// The part of an operand or a result. The axes whose labels it lacks go to `lacking`.
  std::optional<Placed> part_of(Placed value, const List* labels, AxisSet& lacking) const {
    for (const Cut& cut : cuts_) {
      auto dim = dimension_of(cut.label, labels, value.shape.size());
      // A shorter dimension of the same label may have one item for all of a run, as grouped heads
      // do.
      if (dim && quotient(cut.blocks, value.shape[*dim])) dim.reset();
      auto part = dim ? domain_.exact_part(value, *dim, cut.blocks, cut.axis) : value;
      if (!part) return std::nullopt;
      value = *std::move(part);
      if (!dim) lacking |= only(cut.axis);
    }
    if (selected_ != nullptr) {
      if (const auto dim = dimension_of(selected_label_, labels, value.shape.size())) {
        if (value.shape[*dim] != selected_->shape[selected_->selection->dim]) return std::nullopt;
        value.selection = selected_->selection;
        value.selection->dim = *dim;
      } else {
        lacking |= selected_->selection->axes;
      }
    }
    value.view = settled(std::move(value.view));
    return value;
  }

  /// Whether a list of sizes is the whole call's, as a part has them.
  bool divides(const Shape& own, const Shape& whole, const List& labels) const {
    if (own.size() != whole.size()) return false;
    for (std::size_t d = 0; d < own.size(); ++d) {
      std::optional<Extent> size = whole[d];
      if (d < labels.size() && whole[d].count >= 0) {
        for (const Cut& cut : cuts_) {
          if (size && cut.label == labels[d])
            size = quotient(*size, {domain_.mesh.size(only(cut.axis))});
        }
        if (selected_ != nullptr && selected_label_ == labels[d]) size = selected_->selection->size;
      }
      if (size != own[d]) return false;
    }
    return true;
  }

  const Placed* selected() const { return selected_; }

 private:
  struct Cut {
    Term label;
    Axis axis;
    Extent blocks;
  };

  static bool usable(const List* labels, std::size_t dim, Term& label) {
    if (labels == nullptr || dim >= labels->size()) return false;
    label = (*labels)[dim];
    return !label.is<None>() && !label.is<Unknown>() && std::ranges::count(*labels, label) == 1;
  }

  /// Finds the axis's digits among the whole operand's, by their strides.
  bool locate(Axis axis, const Layout& digits, const Placed& whole, const List* labels) {
    Extent leading = kOne;
    const Digit* own = digits.digits().data();
    for (; own->stride == kNone; ++own) leading = leading * own->size;
    Extent before = kOne;
    std::optional<Extent> above;
    for (const Digit& digit : whole.view.layout.digits()) {
      const auto within = quotient(digit.stride * digit.size, own->stride * own->size);
      if (within && quotient(own->stride, digit.stride))
        above = quotient(before * *within, leading);
      before = before * digit.size;
    }
    const Extent ranks{domain_.mesh.size(only(axis))};
    for (std::size_t d = 0; above && d < whole.shape.size(); ++d) {
      const auto blocks = quotient(*above, product(whole.shape, d));
      if (!blocks || !quotient(whole.shape[d], *blocks * ranks)) continue;
      Cut cut{{}, axis, *blocks};
      if (!usable(labels, d, cut.label)) return false;
      // The innermost goes first, which leaves the others' blocks as they are.
      cuts_.insert(
          std::ranges::find_if(cuts_, [&](const Cut& x) { return smaller(x.blocks, *blocks); }),
          cut);
      axes_ |= only(axis);
      return true;
    }
    return false;
  }

  Domain& domain_;
  std::vector<Cut> cuts_;
  AxisSet axes_ = 0;
  const Placed* selected_ = nullptr;
  Term selected_label_;
};

}  // namespace

TermId Calls::function(const Invocation& call) {
  Key key = Key(Form::constant) << call.head << call.literals.size();
  AxisSet varies = domain_.terms.varies(call.head);
  for (const Invocation::Literal& literal : call.literals) {
    key << literal.key;
    varies |= literal.varies;
  }
  return domain_.terms.intern(key, varies);
}

std::vector<Placed> Calls::results(Invocation call) {
  if (auto found = attempt(call)) return *std::move(found);
  for (Placed& operand : call.operands) {
    if (!operand.whole()) operand = domain_.local(operand);
  }
  return *attempt(std::move(call));
}

std::optional<std::vector<Placed>> Calls::attempt(Invocation call) {
  const TermId step = function(call);
  const auto inherited = domain_.inherited(step, call.operands, call.linearity);
  if (!inherited || (inherited->partial & domain_.terms.varies(step)) != 0) return std::nullopt;
  if (inherited->view.term == kZeros && inherited->partial == 0) {
    std::vector<Placed> all;
    all.reserve(call.results.size());
    for (const Shape& shape : call.results) all.push_back(Domain::zeros(shape));
    return all;
  }
  if (std::ranges::any_of(call.operands, &Placed::divided)) {
    const auto found = originals_.find(lookup_key(call));
    if (found == originals_.end()) return std::nullopt;
    for (Whole& whole : found->second) {
      if (auto results = on_parts(call, *inherited, whole)) return results;
    }
    return std::nullopt;
  }
  std::vector<Placed> all = on_whole(call);
  for (Placed& result : all) {
    Placed scaled = *inherited;
    scaled.view = {result.view.scale * inherited->view.scale, result.view.term, result.view.layout};
    scaled.shape = result.shape;
    result = settled(std::move(scaled));
  }
  return all;
}

TermId Calls::intern(const Invocation& call) {
  Terms& terms = domain_.terms;
  const TermId step = function(call);
  Key key = Key(Form::call) << step;
  AxisSet varies = terms.varies(step);
  for (const Placed& operand : call.operands) {
    key << operand.view << operand.shape;
    varies |= terms.varies(operand.view);
  }
  const TermId term = terms.intern(key, varies);
  const auto twin = twins_.find(term);
  return twin == twins_.end() ? term : twin->second;
}

std::vector<Placed> Calls::on_whole(const Invocation& call) {
  const std::size_t known = domain_.terms.size();
  const TermId whole = intern(call);
  std::vector<Placed> all;
  for (const Shape& shape : call.results) {
    const Key key = Key(Form::call) << whole << all.size() << shape;
    all.push_back(domain_.leaf(key, domain_.terms.varies(whole), shape));
  }
  if (closed_ || whole < known) return all;
  std::vector<Whole>& alike = originals_[lookup_key(call)];
  alike.push_back({call, all});
  if (call.regardless) {
    Invocation twin = call;
    twin.literals[call.regardless->first] = call.regardless->second;
    if (const TermId other = intern(twin); other > whole) twins_[other] = whole;
    alike.push_back({std::move(twin), all});
  }
  return all;
}

std::optional<std::vector<Placed>> Calls::on_parts(const Invocation& call, const Placed& inherited,
                                                   Whole& whole) {
  if (!whole.axes) whole.axes = whole.call.axes();
  const Term& axes = *whole.axes;
  if (call.parameters != whole.call.parameters || call.results.size() != whole.results.size())
    return std::nullopt;
  Division division(domain_);
  for (std::size_t i = 0; i < call.operands.size(); ++i) {
    if (!division.learn(call.operands[i], whole.call.operands[i],
                        labels_of(axes, 0, call.parameters[i])))
      return std::nullopt;
  }
  const Placed* selected = division.selected();
  const AxisSet selecting = selected != nullptr ? selected->selection->axes : 0;

  // What each rank has by itself must not meet the items of other ranks, nor enter a sum over them.
  AxisSet varies = domain_.terms.varies(inherited.view.scale);
  for (std::size_t i = 0; i < call.operands.size(); ++i) {
    AxisSet lacking = 0;
    const auto wanted =
        division.part_of(whole.call.operands[i], labels_of(axes, 0, call.parameters[i]), lacking);
    if (!wanted) return std::nullopt;
    const auto given = wanted->selection ? domain_.selected_like(call.operands[i],
                                                                 wanted->selection->dim, *selected)
                                         : call.operands[i];
    if (!given || given->view != wanted->view || given->shape != wanted->shape ||
        given->selection != wanted->selection)
      return std::nullopt;
    if (!given->selection && (domain_.depends(*given) & selecting) != 0) return std::nullopt;
    varies |= domain_.terms.varies(given->view);
  }
  for (std::size_t i = 0; i < call.literals.size(); ++i) {
    const Invocation::Literal& own = call.literals[i];
    const Invocation::Literal& original = whole.call.literals[i];
    const List* labels = labels_of(axes, 0, i);
    if (labels != nullptr && own.sizes && original.sizes
            ? !division.divides(*own.sizes, *original.sizes, *labels)
            : own.key.words() != original.key.words() || (own.varies & selecting) != 0)
      return std::nullopt;
  }

  std::vector<Placed> all;
  for (std::size_t i = 0; i < call.results.size(); ++i) {
    const List* labels = labels_of(axes, 1, i);
    AxisSet summed = 0;
    auto part =
        labels != nullptr ? division.part_of(whole.results[i], labels, summed) : whole.results[i];
    if (!part || part->own_shape() != call.results[i]) return std::nullopt;
    Placed result = inherited;
    result.view = {part->view.scale * inherited.view.scale, part->view.term, part->view.layout};
    result.shape = part->shape;
    result.selection = part->selection;
    const AxisSet routed =
        (summed & selecting) != 0 && selected->selection->kind == Selection::Kind::route
            ? selecting & kMeshAxes
            : 0;
    if ((summed & selecting) != 0 && selected->selection->kind == Selection::Kind::shard)
      return std::nullopt;
    if ((varies & summed & ~routed) != 0) return std::nullopt;
    // The rows that have come to the ranks are those of all their batches.
    result = domain_.total(std::move(result), routed);
    result.partial |= summed;
    if (summed != 0) {
      const Key step = domain_.terms.opaque("summed")
                       << function(call) << inherited.view.scale << inherited.recipe;
      result.recipe = domain_.recipe(domain_.terms.intern(step, 0), call.operands);
    }
    all.push_back(settled(std::move(result)));
  }
  return all;
}

}  // namespace regraft::impl::proof
