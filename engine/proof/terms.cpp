#include "proof/terms.hpp"

#include <cmath>
#include <limits>

namespace regraft::impl::proof {

Scale Scale::to_the(std::int64_t exponent) const {
  if (exponent == 0) return {};
  Scale result{negative && exponent % 2 != 0, powers};
  for (Power& power : result.powers) power.second = (Extent{power.second} * Extent{exponent}).count;
  return result;
}

Scale operator*(const Scale& a, const Scale& b) {
  Scale result{a.negative != b.negative};
  auto left = a.powers.begin();
  for (const auto& [term, exponent] : b.powers) {
    for (; left != a.powers.end() && left->first < term; ++left) result.powers.push_back(*left);
    std::int64_t sum = exponent;
    if (left != a.powers.end() && left->first == term) {
      if (__builtin_add_overflow(sum, left->second, &sum))
        throw ArithmeticError("an exponent does not fit in 64 bits");
      ++left;
    }
    if (sum != 0) result.powers.emplace_back(term, sum);
  }
  result.powers.insert(result.powers.end(), left, a.powers.end());
  return result;
}

bool precedes(const Scale& a, const Scale& b) {
  const Scale ratio = b / a;
  return !ratio.powers.empty() && ratio.powers.front().second > 0;
}

Key& Key::operator<<(const Shape& shape) {
  *this << shape.size();
  for (const Extent size : shape) *this << size;
  return *this;
}

Key& Key::operator<<(const Scale& scale) {
  *this << scale.negative << scale.powers.size();
  for (const auto& [term, exponent] : scale.powers) *this << term << exponent;
  return *this;
}

Key& Key::operator<<(const Layout& layout) {
  *this << layout.digits().size();
  for (const Digit& digit : layout.digits()) *this << digit.size << digit.stride << digit.axis;
  return *this;
}

Key& Key::operator<<(const Key& other) {
  *this << other.words_.size();
  words_.insert(words_.end(), other.words_.begin(), other.words_.end());
  return *this;
}

Terms::Terms() : entries_(kOnes + 1, {Form::constant, 0}) {}

TermId Terms::intern(const Key& key, AxisSet varies) {
  const auto [entry, added] = ids_.try_emplace(key.words(), entries_.size());
  if (added) entries_.push_back({key.form(), varies});
  return entry->second;
}

TermId Terms::literal(const Term& literal) {
  const auto [entry, added] = literals_.try_emplace(literal, entries_.size());
  const auto* number = literal.get<std::int64_t>();
  if (added) entries_.push_back({Form::constant, 0, number != nullptr ? *number : 0});
  return entry->second;
}

AxisSet Terms::varies(const Scale& scale) const {
  AxisSet all = 0;
  for (const auto& [term, exponent] : scale.powers) all |= varies(term);
  return all;
}

Scale Terms::scale(std::int64_t number) {
  constexpr std::int64_t kLargestDivisor = 1 << 16;
  if (number == std::numeric_limits<std::int64_t>::min())
    return scale(number / 2) * scale(std::int64_t{2});
  Scale result{number < 0};
  number = std::abs(number);
  for (std::int64_t divisor = 2; divisor < kLargestDivisor && divisor * divisor <= number;
       ++divisor) {
    for (; number % divisor == 0; number /= divisor) result = result * Scale::of(literal(divisor));
  }
  return number == 1 ? result : result * Scale::of(literal(number));
}

// A rule can only write a third as the float nearest to it.
Scale Terms::scale(double number) {
  constexpr double kLargestExact = 0x1p53;
  constexpr std::int64_t kFinest = 1024;
  const auto is_whole = [](double x) { return std::abs(x) < kLargestExact && x == std::round(x); };
  if (is_whole(number)) return scale(static_cast<std::int64_t>(number));
  if (is_whole(number * kFinest)) return scale(number * kFinest) / scale(kFinest);
  if (const double parts = std::round(1 / number);
      parts != 0 && is_whole(parts) && 1 / parts == number)
    return scale(parts).to_the(-1);
  return {number < 0, {{literal(std::abs(number)), 1}}};
}

std::optional<Fraction> Terms::fraction(const Scale& scale) const {
  constexpr std::int64_t kLargest = std::int64_t{1} << 60;
  Fraction result{scale.negative ? -1 : 1};
  for (const auto& [term, exponent] : scale.powers) {
    const std::int64_t prime = entries_[term].number;
    std::int64_t& side = exponent > 0 ? result.numerator : result.denominator;
    for (std::int64_t i = 0; i < std::abs(exponent); ++i) {
      if (prime == 0 || std::abs(side) > kLargest / prime) return std::nullopt;
      side *= prime;
    }
  }
  return result;
}

View settled(View view) {
  if (view.term > kOnes && !view.layout.constant()) return view;
  if (view.term == kZeros) view.scale = {};
  if (view.term > kOnes) view = {view.scale * Scale::of(view.term), kOnes, view.layout};
  Extent count = kOne;
  for (const Digit& digit : view.layout.digits()) {
    if (digit.axis == kLocal) count = count * digit.size;
  }
  view.layout = Layout::repeated(count);
  return view;
}

}  // namespace regraft::impl::proof
