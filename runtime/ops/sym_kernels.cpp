// The kernels of the sym dialect: Python's arithmetic on integers and floats.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "ir/size.hpp"
#include "ops/kernel.hpp"

namespace regraft::impl::runtime {
namespace {

using c10::IValue;

double real(const IValue& number) { return number.toScalar().toDouble(); }
std::int64_t whole(const IValue& number) { return number.toScalar().toLong(); }
bool exact(const Stack& numbers) { return std::ranges::none_of(numbers, &IValue::isDouble); }

/// Integers go through `Size`, which rounds as Python does and reports overflow.
IValue arithmetic(const Stack& s, auto on_sizes, auto on_reals) {
  if (!exact(s)) return on_reals(real(s[0]), real(s[1]));
  return on_sizes(Size(whole(s[0])), Size(whole(s[1]))).constant().value_or(0);
}

template <class Operation>
IValue arithmetic(const Stack& s) {
  return arithmetic(s, Operation(), Operation());
}

template <class Comparison>
IValue compare(const Stack& s) {
  return exact(s) ? Comparison()(whole(s[0]), whole(s[1])) : Comparison()(real(s[0]), real(s[1]));
}

double quotient(double a, double b) {
  TORCH_CHECK(b != 0, "division by zero");
  return a / b;
}

IValue floor_division(const Stack& s) {
  return arithmetic(
      s, [](const Size& a, const Size& b) { return floordiv(a, b); },
      [](double a, double b) { return std::floor(quotient(a, b)); });
}

IValue remainder(const Stack& s) {
  return arithmetic(
      s, [](const Size& a, const Size& b) { return mod(a, b); },
      [](double a, double b) { return a - (b * std::floor(quotient(a, b))); });
}

IValue power(const Stack& s) {
  if (!exact(s) || whole(s[1]) < 0) return std::pow(real(s[0]), real(s[1]));
  Size result(1);
  Size square(whole(s[0]));
  for (std::int64_t left = whole(s[1]); left > 0; left /= 2) {
    if (left % 2 == 1) result = result * square;
    if (left > 1) square = square * square;
  }
  return result.constant().value_or(0);
}

IValue pick(const Stack& s, bool first) {
  const IValue& chosen = s[first ? 0 : 1];
  return exact(s) ? chosen : IValue(real(chosen));
}

IValue rounded(const Stack& s, double (*round)(double)) {
  return exact(s) ? whole(s[0]) : c10::Scalar(round(real(s[0]))).toLong();
}

struct Entry {
  std::string_view name;
  IValue (*apply)(const Stack&);
};

constexpr std::array kEntries = std::to_array<Entry>({
    {"sym.add", arithmetic<std::plus<>>},
    {"sym.sub", arithmetic<std::minus<>>},
    {"sym.mul", arithmetic<std::multiplies<>>},
    {"sym.floordiv", floor_division},
    {"sym.mod", remainder},
    {"sym.pow", power},
    {"sym.min", [](const Stack& s) { return pick(s, compare<std::less_equal<>>(s).toBool()); }},
    {"sym.max", [](const Stack& s) { return pick(s, compare<std::greater_equal<>>(s).toBool()); }},
    {"sym.neg", [](const Stack& s) { return arithmetic<std::multiplies<>>({s[0], -1}); }},
    {"sym.truediv", [](const Stack& s) { return IValue(quotient(real(s[0]), real(s[1]))); }},
    {"sym.sqrt", [](const Stack& s) { return IValue(std::sqrt(real(s[0]))); }},
    {"sym.float", [](const Stack& s) { return IValue(real(s[0])); }},
    {"sym.floor",
     [](const Stack& s) { return rounded(s, [](double x) { return std::floor(x); }); }},
    {"sym.ceil", [](const Stack& s) { return rounded(s, [](double x) { return std::ceil(x); }); }},
    {"sym.trunc",
     [](const Stack& s) { return rounded(s, [](double x) { return std::trunc(x); }); }},
    {"sym.eq", compare<std::equal_to<>>},
    {"sym.ne", compare<std::not_equal_to<>>},
    {"sym.lt", compare<std::less<>>},
    {"sym.le", compare<std::less_equal<>>},
    {"sym.gt", compare<std::greater<>>},
    {"sym.ge", compare<std::greater_equal<>>},
    {"sym.and", compare<std::logical_and<>>},
    {"sym.or", compare<std::logical_or<>>},
    {"sym.not", [](const Stack& s) { return IValue(!s[0].toBool()); }},
});

}  // namespace

Kernel sym_kernel(std::string_view op) {
  const auto* entry = std::ranges::find(kEntries, op, &Entry::name);
  if (entry == kEntries.end()) return {};
  return [apply = entry->apply](Context& /*context*/, Stack& stack) { stack = {apply(stack)}; };
}

}  // namespace regraft::impl::runtime
