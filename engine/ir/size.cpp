#include "ir/size.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kMostTerms = 256;
constexpr std::size_t kMostFactors = 64;
constexpr std::size_t kLongestFactor = 4096;

void require_no_overflow(bool overflowed) {
  if (overflowed) throw ArithmeticError("the result does not fit in 64 bits");
}

void require_small(bool small) {
  if (!small) throw ArithmeticError("the symbolic size is too complex");
}

std::int64_t times(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  require_no_overflow(__builtin_mul_overflow(a, b, &product));
  return product;
}

std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  if (b == -1) return times(a, -1);
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

}  // namespace

Size::Size(std::int64_t constant) { add({}, constant); }

Size Size::symbol(std::string name) {
  Size size;
  size.add({{std::move(name), true}}, 1);
  return size;
}

// about(estimate, name) depends on the data. It equals only itself, and evaluates to its estimate.
std::optional<Size> Size::call(std::string_view function, const Size& a, const Size& b) {
  if (function == "floordiv") return floordiv(a, b);
  if (function == "mod") return mod(a, b);
  if (function == "min") return min(a, b);
  if (function == "max") return max(a, b);
  if (function == "about") return opaque(function, a, b, true);
  return std::nullopt;
}

std::optional<std::int64_t> Size::constant() const {
  if (coefficients_.empty()) return 0;
  if (coefficients_.rbegin()->first.empty()) return coefficients_.begin()->second;
  return std::nullopt;
}

std::optional<std::int64_t> Size::evaluate(const SymbolValues& values) const {
  const auto number = [&values](const Factor& factor) -> std::optional<std::int64_t> {
    if (!factor.arguments) return values(factor.text);
    const auto a = factor.arguments->front().evaluate(values);
    if (factor.function() == "about") return a;
    const auto b = factor.arguments->back().evaluate(values);
    if (!a || !b) return std::nullopt;
    const auto result = call(factor.function(), Size(*a), Size(*b));
    return result ? result->constant() : std::nullopt;
  };
  std::int64_t sum = 0;
  for (const auto& [product, coefficient] : coefficients_) {
    std::int64_t term = coefficient;
    for (const Factor& factor : product) {
      const auto known = number(factor);
      if (!known) return std::nullopt;
      term = times(term, *known);
    }
    require_no_overflow(__builtin_add_overflow(sum, term, &sum));
  }
  return sum;
}

bool Size::provably_nonnegative() const {
  return std::ranges::all_of(coefficients_, [](const auto& term) {
    return term.second > 0 && std::ranges::all_of(term.first, &Factor::nonnegative);
  });
}

std::string Size::text() const {
  std::string out;
  const auto print = [&out](const Product& product, std::int64_t coefficient) {
    std::string digits = std::to_string(coefficient);
    if (coefficient < 0) digits.erase(0, 1);
    if (!out.empty()) out += coefficient < 0 ? " - " : " + ";
    if (out.empty() && coefficient < 0) out += '-';
    if (product.empty()) out += digits;
    if (!product.empty() && digits != "1") out += digits + '*';
    out += join(product, "*", &Factor::text);
  };
  for (const auto& [product, coefficient] : coefficients_) {
    if (!product.empty()) print(product, coefficient);
  }
  if (const auto last = coefficients_.find({}); last != coefficients_.end())
    print({}, last->second);
  return out.empty() ? "0" : out;
}

Size Size::opaque(std::string_view function, const Size& a, const Size& b, bool nonnegative) {
  std::string text = concat(function, "(", a.text(), ", ", b.text(), ")");
  require_small(text.size() <= kLongestFactor);
  Size size;
  size.add({{std::move(text), nonnegative, std::make_shared<std::vector<Size>>(std::vector{a, b})}},
           1);
  return size;
}

std::optional<Size> Size::divided_exactly(const Size& divisor) const {
  if (divisor.coefficients_.empty()) throw ArithmeticError("division by zero");
  if (*this == divisor) return Size(1);
  if (divisor.coefficients_.size() != 1) return std::nullopt;
  const auto& [factors, scale] = *divisor.coefficients_.begin();
  Size quotient;
  for (const auto& [product, coefficient] : coefficients_) {
    if (scale != -1 && coefficient % scale != 0) return std::nullopt;
    if (!std::ranges::includes(product, factors)) return std::nullopt;
    Product rest;
    std::ranges::set_difference(product, factors, std::back_inserter(rest));
    quotient.add(rest, floor_quotient(coefficient, scale));
  }
  return quotient;
}

void Size::add(const Product& product, std::int64_t coefficient) {
  if (coefficient == 0) return;
  std::int64_t& sum = coefficients_[product];
  require_no_overflow(__builtin_add_overflow(sum, coefficient, &sum));
  if (sum == 0) coefficients_.erase(product);
  require_small(coefficients_.size() <= kMostTerms && product.size() <= kMostFactors);
}

Size operator+(const Size& a, const Size& b) {
  Size sum = a;
  for (const auto& [product, coefficient] : b.coefficients_) sum.add(product, coefficient);
  return sum;
}

Size operator-(const Size& a, const Size& b) { return a + b * Size(-1); }

Size operator*(const Size& a, const Size& b) {
  Size result;
  for (const auto& [left, left_scale] : a.coefficients_) {
    for (const auto& [right, right_scale] : b.coefficients_) {
      Size::Product product;
      std::ranges::merge(left, right, std::back_inserter(product));
      result.add(product, times(left_scale, right_scale));
    }
  }
  return result;
}

Size floordiv(const Size& a, const Size& b) {
  if (auto exact = a.divided_exactly(b)) return *std::move(exact);
  if (const auto x = a.constant(), y = b.constant(); x && y) return Size(floor_quotient(*x, *y));
  return Size::opaque("floordiv", a, b, a.provably_nonnegative() && b.provably_nonnegative());
}

Size mod(const Size& a, const Size& b) {
  if (a.divided_exactly(b)) return Size(0);
  if (a.constant() && b.constant()) return a - b * floordiv(a, b);
  return Size::opaque("mod", a, b, b.provably_nonnegative());
}

Size min(const Size& a, const Size& b) {
  if (const auto x = a.constant(), y = b.constant(); x && y) return Size(std::min(*x, *y));
  if ((a - b).provably_nonnegative()) return b;
  if ((b - a).provably_nonnegative()) return a;
  return Size::opaque("min", a, b, a.provably_nonnegative() && b.provably_nonnegative());
}

Size max(const Size& a, const Size& b) {
  const Size least = min(a, b);
  if (least == a) return b;
  if (least == b) return a;
  return Size::opaque("max", a, b, a.provably_nonnegative() || b.provably_nonnegative());
}

}  // namespace regraft::impl
