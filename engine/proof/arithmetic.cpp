// Sums, products and other functions of elements, with what they make of partial values.
#include <algorithm>

#include "proof/domain.hpp"

namespace regraft::impl::proof {
namespace {

constexpr AxisSet kOfMicroBatches = only(kMicroBatches);

bool is_zero(const Placed& value) { return value.view.term == kZeros && value.partial == 0; }

std::vector<View> views(const std::vector<Placed>& values) {
  std::vector<View> all;
  all.reserve(values.size());
  for (const Placed& value : values) all.push_back(value.view);
  return all;
}

/// Gives `result` the micro-batches of the operands, if those that have any agree.
bool take_micro_batches(const std::vector<Placed>& operands, Placed& result) {
  for (const Placed& operand : operands) {
    if (operand.micro_batches.empty()) continue;
    if (!result.micro_batches.empty() && result.micro_batches != operand.micro_batches)
      return false;
    result.micro_batches = operand.micro_batches;
  }
  return true;
}

/// The gate that all values share, of those that are not zero anyway.
TermId shared_gate(const auto& values) {
  std::optional<TermId> gate;
  for (const Placed& value : values) {
    if (!is_zero(value)) gate = gate.value_or(value.gate) == value.gate ? value.gate : kOnes;
  }
  return gate.value_or(kOnes);
}

Placed shaped_like(Placed result, const Placed& like, View view) {
  view.scale = view.scale * result.view.scale;
  result.view = std::move(view);
  result.shape = like.shape;
  result.selection = like.selection;
  return settled(std::move(result));
}

}  // namespace

Placed Domain::or_locally(std::vector<Placed> operands, const auto& attempt) {
  if (auto result = attempt(operands)) return *std::move(result);
  for (Placed& operand : operands) operand = local(operand);
  if (auto result = attempt(operands)) return *std::move(result);
  throw Obstacle("its operands do not broadcast");
}

TermId Domain::recipe(TermId step, std::span<const Placed> operands) {
  Key all = terms.opaque("recipe") << step;
  for (Placed operand : operands) {
    all << operand.shape;
    operand.micro_batches.clear();
    all << key(operand);
  }
  return terms.intern(all, 0);
}

bool Domain::broadcast(std::vector<Placed>& operands) {
  Shape shape;
  for (const Placed& operand : operands) {
    const Shape own = operand.own_shape();
    if (own.size() > shape.size()) shape.insert(shape.begin(), own.size() - shape.size(), kOne);
    for (std::size_t d = 0; d < own.size(); ++d) {
      if (own[d] != kOne) shape[shape.size() - own.size() + d] = own[d];
    }
  }
  for (Placed& operand : operands) operand = expand(std::move(operand), shape);
  const auto selected =
      std::ranges::find_if(operands, [](const Placed& x) { return x.selection.has_value(); });
  if (selected == operands.end()) return true;
  const Placed like{.shape = selected->shape, .selection = selected->selection};
  for (Placed& operand : operands) {
    auto alike = selected_like(operand, like.selection->dim, like);
    if (!alike) return false;
    operand = *std::move(alike);
  }
  return true;
}

std::optional<Placed> Domain::inherited(TermId function, std::vector<Placed>& operands,
                                        const Linearity& linearity) {
  Placed result;
  for (const Placed& operand : operands) result.partial |= operand.partial;
  for (const Axis axis : members(result.partial)) {
    const auto passes = [&](const std::vector<std::size_t>& group) {
      for (std::size_t i = 0; i < operands.size(); ++i) {
        const Placed& operand = operands[i];
        if (std::ranges::count(group, i) > 0
                ? (operand.partial & only(axis)) == 0 && !is_zero(operand)
                : (depends(operand) & only(axis)) != 0)
          return false;
      }
      return true;
    };
    if (std::ranges::none_of(linearity, passes)) return std::nullopt;
  }
  if (!take_micro_batches(operands, result)) return std::nullopt;
  if (result.partial != 0) result.recipe = recipe(function, operands);

  for (const std::vector<std::size_t>& group : linearity) {
    const auto chosen =
        group | std::views::transform([&](std::size_t i) -> Placed& { return operands[i]; });
    if (const TermId gate = shared_gate(chosen); gate != kOnes) result.gate = gate;
    const auto first =
        std::ranges::find_if(chosen, [](const Placed& x) { return x.view.term != kZeros; });
    if (first == chosen.end()) {
      if (!group.empty()) result.view.term = kZeros;
      continue;
    }
    const Scale shared = (*first).view.scale;
    result.view.scale = result.view.scale * shared;
    for (Placed& operand : chosen) {
      if (operand.view.term != kZeros) operand.view.scale = operand.view.scale / shared;
    }
  }
  return result;
}

std::optional<Placed> Domain::accumulate(const std::vector<Placed>& addends) const {
  Placed result = addends.front();
  if ((result.partial & kOfMicroBatches) == 0) return std::nullopt;
  std::vector<std::int64_t> all;
  for (const Placed& addend : addends) {
    result.micro_batches = addend.micro_batches;
    if (!same(result, addend)) return std::nullopt;
    all.insert(all.end(), addend.micro_batches.begin(), addend.micro_batches.end());
  }
  std::ranges::sort(all);
  if (std::ranges::adjacent_find(all) != all.end()) return std::nullopt;
  if (std::ssize(all) == mesh.micro_batches) result.partial &= ~kOfMicroBatches;
  result.micro_batches = std::move(all);
  result.gate = shared_gate(addends);
  return settled(std::move(result));
}

std::optional<Placed> Domain::try_plus(std::vector<Placed> addends) {
  if (!broadcast(addends)) return std::nullopt;
  if (std::ranges::all_of(addends, is_zero)) return addends.front();
  std::erase_if(addends, is_zero);
  if (addends.size() == 1) return addends.front();
  if (auto sum = accumulate(addends)) return sum;

  Placed result{.gate = shared_gate(addends)};
  if (!take_micro_batches(addends, result)) return std::nullopt;
  for (const Placed& addend : addends) result.partial |= addend.partial;
  if (result.partial != 0) result.recipe = recipe(terms.literal("plus"), addends);
  // What is added to each rank's term is added to their sum once for each rank.
  for (Placed& addend : addends) {
    const AxisSet lacking = result.partial & ~addend.partial;
    if (lacking == 0) continue;
    if ((lacking & ~kMeshAxes) != 0 || (selecting(addend) & lacking) != 0) return std::nullopt;
    addend.view = algebra_.total(addend.view, lacking, mesh);
  }
  auto sum = algebra_.sum(views(addends));
  if (!sum) return std::nullopt;
  return shaped_like(std::move(result), addends.front(), *std::move(sum));
}

Placed Domain::plus(std::vector<Placed> addends) {
  return or_locally(std::move(addends),
                    [this](const std::vector<Placed>& all) { return try_plus(all); });
}

Placed Domain::multiply(std::vector<Placed> operands, const std::vector<std::int64_t>& exponents) {
  Linearity linearity;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (exponents[i] == 1) linearity.push_back({i});
  }
  const TermId function = terms.literal(linearity.size() == operands.size() ? "times" : "over");
  return or_locally(std::move(operands), [&](std::vector<Placed> all) -> std::optional<Placed> {
    auto result = broadcast(all) ? inherited(function, all, linearity) : std::nullopt;
    if (!result) return std::nullopt;
    std::vector<Algebra::Factor> factors;
    factors.reserve(all.size());
    for (std::size_t i = 0; i < all.size(); ++i) factors.push_back({all[i].view, exponents[i]});
    auto view = algebra_.product(factors);
    if (!view) return std::nullopt;
    return shaped_like(*std::move(result), all.front(), *std::move(view));
  });
}

Placed Domain::times(std::vector<Placed> factors) {
  // A gate does nothing to a tensor that is zero whenever it is shut.
  for (const Placed& gated : factors) {
    for (Placed& factor : factors) {
      if (&factor != &gated && factor.whole() &&
          std::ranges::count(factor.view.scale.powers, Scale::Power(gated.gate, 1)) > 0)
        factor.view.scale = factor.view.scale / Scale::of(gated.gate);
    }
  }
  const std::vector<std::int64_t> exponents(factors.size(), 1);
  return multiply(std::move(factors), exponents);
}

Placed Domain::over(const Placed& dividend, const Placed& divisor) {
  if (divisor.view.term == kZeros)
    return elementwise(terms.literal("over"), {dividend, divisor}, {});
  return multiply({dividend, divisor}, {1, -1});
}

Placed Domain::elementwise(TermId function, std::vector<Placed> operands,
                           const Linearity& linearity) {
  return or_locally(std::move(operands), [&](std::vector<Placed> all) -> std::optional<Placed> {
    auto result = broadcast(all) ? inherited(function, all, linearity) : std::nullopt;
    if (!result) return std::nullopt;
    const AxisSet alike = result->partial | (all[0].selection ? all[0].selection->axes : 0);
    if ((terms.varies(function) & alike) != 0) return std::nullopt;
    auto view = result->view.term == kZeros ? View{{}, kZeros, all[0].view.layout}
                                            : algebra_.apply(function, views(all));
    if (!view) return std::nullopt;
    return shaped_like(*std::move(result), all.front(), *std::move(view));
  });
}

TermId Domain::gate(const Placed& mask) {
  return terms.intern(terms.opaque("gate") << key(mask), depends(mask) & ~kOfMicroBatches);
}

Placed Domain::total(Placed value, AxisSet axes) {
  if (axes == 0) return value;
  if ((selecting(value) & axes) != 0) value = local(value);
  if ((value.partial & ~axes) != 0)
    value.recipe = recipe(terms.intern(terms.opaque("total") << axes, 0), {&value, 1});
  value.view = algebra_.total(value.view, axes & ~value.partial, mesh);
  value.partial &= ~axes;
  value.gate = kOnes;
  return settled(std::move(value));
}

}  // namespace regraft::impl::proof
