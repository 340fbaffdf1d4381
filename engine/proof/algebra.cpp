#include "proof/algebra.hpp"

#include <algorithm>
#include <numeric>

namespace regraft::impl::proof {
namespace {

/// A longer sum or product stays closed, or a residual stream would take quadratic time.
constexpr std::size_t kMostOpened = 12;

/// Cuts a digit of a layout over a dense term where the term's own digits meet. Each piece has the
/// index of one of those, and its stride within it. The slowest comes first.
std::optional<std::vector<std::pair<Digit, std::size_t>>> pieces(Digit digit,
                                                                 const Layout::Digits& own) {
  std::vector<std::pair<Digit, std::size_t>> all;
  for (std::size_t i = own.size(); i-- > 0 && digit.size != kOne;) {
    if (quotient(digit.stride, own[i].stride * own[i].size)) continue;
    const auto step = quotient(digit.stride, own[i].stride);
    const auto room = step ? quotient(own[i].size, *step) : std::nullopt;
    if (!room) return std::nullopt;
    const Extent size = quotient(*room, digit.size) ? digit.size : *room;
    const auto rest = quotient(digit.size, size);
    if (!rest) return std::nullopt;
    all.insert(all.begin(), {{size, *step, digit.axis}, i});
    digit = {*rest, digit.stride * size, digit.axis};
  }
  if (digit.size != kOne) return std::nullopt;
  return all;
}

}  // namespace

std::optional<Algebra::Table> Algebra::aligned(const std::vector<Factor>& operands) {
  Table table;
  AxisSet axes = 0;
  for (const auto& [view, exponent] : operands) {
    axes |= view.layout.axes();
    table.columns.push_back({view.scale, view.term, exponent, {}});
  }
  std::vector<Axis> order = members(axes);
  order.push_back(kLocal);
  for (const Axis axis : order) {
    std::vector<Layout::Digits> rest;
    rest.reserve(operands.size());
    for (const Factor& operand : operands) rest.push_back(operand.view.layout.along(axis).digits());
    while (true) {
      std::optional<Extent> size;
      for (const Layout::Digits& digits : rest) {
        if (!digits.empty()) size = common_divisor(size.value_or(digits[0].size), digits[0].size);
      }
      if (!size) break;
      if (*size == kOne || *size == kNone) return std::nullopt;
      table.digits.push_back({*size, kNone, axis});
      for (std::size_t i = 0; i < rest.size(); ++i) {
        Extent& stride = table.columns[i].strides.emplace_back(kNone);
        if (rest[i].empty()) continue;
        Digit& digit = rest[i].front();
        digit.size = *quotient(digit.size, *size);
        stride = digit.stride * digit.size;
        if (digit.size == kOne) rest[i].erase(rest[i].begin());
      }
    }
  }
  return table;
}

View Algebra::intern(Key key, const Table& table, AxisSet varies) {
  const auto& columns = table.columns;
  std::vector<std::size_t> order;
  for (std::size_t row = 0; row < table.digits.size(); ++row) {
    const auto moves = [row](const Column& column) { return column.strides[row] != kNone; };
    if (std::ranges::any_of(columns, moves)) order.push_back(row);
  }
  std::ranges::stable_sort(order, [&](std::size_t a, std::size_t b) {
    const auto differs = [&](const Column& column) {
      return column.strides[a] != column.strides[b];
    };
    const auto first = std::ranges::find_if(columns, differs);
    return first != columns.end() && smaller(first->strides[b], first->strides[a]);
  });

  Layout::Digits seen = table.digits;
  Extent count = kOne;
  for (std::size_t i = order.size(); i-- > 0;) {
    seen[order[i]].stride = count;
    count = count * seen[order[i]].size;
  }

  Table sorted{{}, columns};
  for (Column& column : sorted.columns) column.strides.clear();
  for (const std::size_t row : order) {
    const Extent size = seen[row].size;
    bool continues = !sorted.digits.empty();
    for (std::size_t i = 0; i < columns.size() && continues; ++i)
      continues = sorted.columns[i].strides.back() == columns[i].strides[row] * size;
    if (!continues) {
      sorted.digits.push_back({kOne, kNone});
      for (Column& column : sorted.columns) column.strides.emplace_back();
    }
    sorted.digits.back() = {sorted.digits.back().size * size, seen[row].stride};
    for (std::size_t i = 0; i < columns.size(); ++i)
      sorted.columns[i].strides.back() = columns[i].strides[row];
  }

  key << sorted.digits.size();
  for (const Digit& digit : sorted.digits) key << digit.size;
  for (const Column& column : sorted.columns) {
    key << column.scale << column.term << column.exponent;
    for (const Extent stride : column.strides) key << stride;
    varies |= terms_.varies(column.scale) | terms_.varies(column.term);
  }
  const TermId term = terms_.intern(key, varies);
  if (key.form() != Form::elementwise && columns.size() <= kMostOpened)
    tables_.try_emplace(term, std::move(sorted));
  return settled({{}, term, Layout::from(seen)});
}

std::vector<Algebra::Factor> Algebra::opened(const View& view, Form form) const {
  View closed = view;
  if (view.term == kOnes && form == Form::sum) {
    // A sum of scalars stands in the scale.
    const auto found = std::ranges::find_if(view.scale.powers, [this](Scale::Power power) {
      return power.second == 1 && terms_.form(power.first) == Form::sum;
    });
    if (found != view.scale.powers.end())
      closed = {view.scale / Scale::of(found->first), found->first, view.layout};
  }
  const auto table = terms_.form(closed.term) == form ? tables_.find(closed.term) : tables_.end();
  if (table == tables_.end()) return {{view}};

  const auto& columns = table->second.columns;
  std::vector<Layout::Digits> layouts(columns.size());
  for (const Digit& digit : closed.layout.digits()) {
    if (digit.stride == kNone) {
      for (Layout::Digits& layout : layouts) layout.push_back(digit);
      continue;
    }
    const auto cut = pieces(digit, table->second.digits);
    if (!cut) return {{view}};
    for (const auto& [piece, row] : *cut) {
      for (std::size_t i = 0; i < columns.size(); ++i)
        layouts[i].push_back({piece.size, piece.stride * columns[i].strides[row], piece.axis});
    }
  }
  std::vector<Factor> all;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const Scale scale = form == Form::sum || i == 0 ? closed.scale * columns[i].scale : Scale();
    all.push_back(
        {settled({scale, columns[i].term, Layout::from(layouts[i])}), columns[i].exponent});
  }
  return all;
}

// Nothing cancels, here or in a product: a constant would no longer show how the ranks divide it.
std::optional<View> Algebra::sum(const std::vector<View>& addends) {
  std::vector<Factor> all;
  for (const View& addend : addends) {
    if (addend.term == kZeros) continue;
    for (Factor& next : opened(addend, Form::sum)) {
      std::optional<Fraction> ratio;
      const auto like = std::ranges::find_if(all, [&](const Factor& known) {
        if (known.view.term != next.view.term || known.view.layout != next.view.layout)
          return false;
        ratio = terms_.fraction(next.view.scale / known.view.scale);
        return ratio && ratio->numerator + ratio->denominator != 0;
      });
      if (like == all.end()) {
        all.push_back(std::move(next));
      } else {
        const Scale both = terms_.scale(ratio->numerator + ratio->denominator);
        like->view.scale = like->view.scale * both / terms_.scale(ratio->denominator);
      }
    }
  }
  if (all.empty()) return settled({{}, kZeros, addends.front().layout});
  if (all.size() == 1) return all.front().view;

  std::ranges::stable_sort(all, [](const Factor& a, const Factor& b) {
    return a.view.term != b.view.term ? a.view.term < b.view.term
                                      : precedes(a.view.scale, b.view.scale);
  });
  const Scale shared = all.front().view.scale;
  for (Factor& addend : all) addend.view.scale = addend.view.scale / shared;
  const auto table = aligned(all);
  if (!table) return std::nullopt;
  View result = intern(Key(Form::sum), *table);
  result.scale = result.scale * shared;
  return result;
}

std::optional<View> Algebra::product(const std::vector<Factor>& factors) {
  Scale scale;
  std::vector<Factor> all;
  for (const auto& [view, exponent] : factors) {
    if (view.term == kZeros && exponent > 0) return view;
    scale = scale * view.scale.to_the(exponent);
    for (Factor& next : opened({{}, view.term, view.layout}, Form::product)) {
      next.exponent = (Extent{next.exponent} * Extent{exponent}).count;
      scale = scale * std::exchange(next.view.scale, {}).to_the(next.exponent);
      if (next.view.term == kOnes) continue;
      const auto like = std::ranges::find_if(all, [&](const Factor& known) {
        return known.view == next.view && (known.exponent > 0) == (next.exponent > 0);
      });
      if (like == all.end()) {
        all.push_back(std::move(next));
      } else if (__builtin_add_overflow(like->exponent, next.exponent, &like->exponent)) {
        throw ArithmeticError("an exponent does not fit in 64 bits");
      }
    }
  }
  if (all.empty()) return settled({scale, kOnes, factors.front().view.layout});
  if (all.size() == 1 && all[0].exponent == 1)
    return View{scale, all[0].view.term, all[0].view.layout};

  std::ranges::stable_sort(all, {},
                           [](const Factor& a) { return std::pair(a.view.term, a.exponent); });
  const auto table = aligned(all);
  if (!table) return std::nullopt;
  View result = intern(Key(Form::product), *table);
  result.scale = result.scale * scale;
  return result;
}

std::optional<View> Algebra::apply(TermId function, const std::vector<View>& operands) {
  std::vector<Factor> all;
  all.reserve(operands.size());
  for (const View& operand : operands) all.push_back({operand});
  const auto table = aligned(all);
  if (!table) return std::nullopt;
  return intern(Key(Form::elementwise) << function, *table, terms_.varies(function));
}

View Algebra::total(const View& view, AxisSet axes, const Mesh& mesh) {
  if (((terms_.varies(view) | view.layout.axes()) & axes) == 0)
    return settled({view.scale * terms_.scale(mesh.size(axes)), view.term, view.layout});
  std::vector<View> totals;
  for (const Factor& addend : opened(view, Form::sum))
    totals.push_back(total_of_addend(addend.view, axes, mesh));
  if (totals.size() == 1) return totals.front();
  auto all = sum(totals);
  return all ? *std::move(all) : total_of_addend(view, axes, mesh);
}

// The new term is indexed as the old one, so the layout only loses the digits of the axes.
View Algebra::total_of_addend(const View& view, AxisSet axes, const Mesh& mesh) {
  AxisSet differing = (terms_.varies(view) | view.layout.axes()) & axes;
  View result{terms_.scale(mesh.size(axes & ~differing)), view.term, view.layout};
  result.scale.negative = view.scale.negative;
  View addend{{}, view.term};
  for (const Scale::Power& power : view.scale.powers) {
    Scale& side = (terms_.varies(power.first) & axes) != 0 ? addend.scale : result.scale;
    side = side * Scale{false, {power}};
  }
  if (differing == 0) return settled(result);
  for (const Axis axis : members(view.layout.axes() & axes)) {
    addend.layout = addend.layout.with(axis, view.layout.along(axis));
    result.layout = result.layout.with(axis, {});
  }
  if (addend.term == kOnes && addend.scale.powers.size() == 1 && addend.scale.powers[0].second == 1)
    addend = {{}, addend.scale.powers[0].first};
  // A total of totals is one, in whatever order the axes came.
  if (const auto inner = totals_.find(addend.term);
      inner != totals_.end() && addend.layout == Layout() &&
      (terms_.varies(addend.scale) & inner->second.axes) == 0) {
    differing |= inner->second.axes;
    const Scale outer = std::exchange(addend, inner->second.addend).scale;
    addend.scale = addend.scale * outer;
  }
  result.term =
      terms_.intern(Key(Form::total) << addend << differing, terms_.varies(addend) & ~differing);
  totals_.try_emplace(result.term, addend, differing);
  return settled(result);
}

}  // namespace regraft::impl::proof
