// Arithmetic and comparisons, on numbers and on symbolic sizes.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>

#include "eval/builtins.hpp"

namespace regraft::impl {
namespace {

using namespace sort;

constexpr Sort kArithmetic = kNumeric | kTruth;
constexpr Sort kSummable = kArithmetic | kText | kList;

/// A number that only the running program knows, or a tensor in a slot that may hold a number.
bool undetermined(const Term& term) { return term.is<Unknown>() || term.is<ValueId>(); }

std::optional<double> to_real(const Term& term) {
  if (const auto* whole = term.get<std::int64_t>()) return static_cast<double>(*whole);
  if (const auto* flag = term.get<bool>()) return *flag ? 1 : 0;
  if (const auto* real = term.get<double>()) return *real;
  return std::nullopt;
}

/// Integers whose sum and product cannot overflow. They need no `Size`, which allocates.
bool are_small(const Term& a, const Term& b) {
  const auto small = [](const Term& term) {
    return term.is<std::int64_t>() && std::in_range<std::int32_t>(term.as<std::int64_t>());
  };
  return small(a) && small(b);
}

/// Applies `exact` to two sizes, else `real` to two numbers.
Term numeric(const Graph& graph, const Term& left, const Term& right, auto exact, auto real) {
  const Term a = known_size(graph, left);
  const Term b = known_size(graph, right);
  for (const Term& side : {a, b}) {
    if (!to_real(side) && !side.is<Size>() && !undetermined(side))
      throw Misuse("a number", side, graph);
  }
  if (const auto x = to_size(a), y = to_size(b); x && y) return exact(*x, *y);
  if (const auto x = to_real(a), y = to_real(b); x && y) return real(*x, *y);
  return Unknown();
}

template <class Operation>
Term arithmetic(const Call& call) {
  if (are_small(call[0], call[1]))
    return Operation()(call[0].as<std::int64_t>(), call[1].as<std::int64_t>());
  return numeric(call.graph(), call[0], call[1], Operation(), Operation());
}

Term add(const Call& call) {
  if (call[0].is<std::string>()) return call.text(0) + call.text(1);
  if (!call[0].is<List>()) return arithmetic<std::plus<>>(call);
  List joined = call.list(0);
  joined.insert(joined.end(), call.list(1).begin(), call.list(1).end());
  return joined;
}

Term negate(const Call& call) {
  return numeric(call.graph(), call[0], -1, std::multiplies(), std::multiplies());
}

Term divide(const Call& call) {
  const auto real = [](double a, double b) { return Term(a / b); };
  const auto exact = [&real](const Size& a, const Size& b) {
    const auto x = a.constant();
    const auto y = b.constant();
    return x && y ? real(static_cast<double>(*x), static_cast<double>(*y)) : Unknown();
  };
  return numeric(call.graph(), call[0], call[1], exact, real);
}

/// It has the sign of `b`.
double real_mod(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

double real_floordiv(double a, double b) { return std::round((a - real_mod(a, b)) / b); }

Term whole_division(const Call& call, auto operation, double (*on_floats)(double, double)) {
  const auto real = [on_floats](double a, double b) {
    return b == 0 ? Term(Unknown()) : on_floats(a, b);
  };
  const auto exact = [&operation](const Size& a, const Size& b) {
    return b == Size(0) ? Term(Unknown()) : Term(operation(a, b));
  };
  return numeric(call.graph(), call[0], call[1], exact, real);
}

Term size_less(const Size& a, const Size& b) {
  if (const auto x = a.constant(), y = b.constant(); x && y) return *x < *y;
  if ((b - a - Size(1)).provably_nonnegative()) return true;
  return (a - b).provably_nonnegative() ? Term(false) : Unknown();
}

Term opposite(const Term& truth) { return truth.is<bool>() ? Term(!truth.as<bool>()) : truth; }

Term less(const Graph& graph, const Term& a, const Term& b) {
  if (are_small(a, b)) return a.as<std::int64_t>() < b.as<std::int64_t>();
  return numeric(graph, a, b, size_less, std::less());
}

Term at_most(const Graph& graph, const Term& a, const Term& b) {
  if (are_small(a, b)) return a.as<std::int64_t>() <= b.as<std::int64_t>();
  const auto exact = [](const Size& x, const Size& y) { return opposite(size_less(y, x)); };
  return numeric(graph, a, b, exact, std::less_equal());
}

Term size_equal(const Size& a, const Size& b) {
  return a == b ? Term(true) : opposite(either(size_less(a, b), size_less(b, a)));
}

Term all_equal(const Graph& graph, const List& a, const List& b) {
  Term result = a.size() == b.size();
  for (std::size_t i = 0; i < a.size() && result != Term(false); ++i) {
    result = both(result, equal(graph, a[i], b[i]));
  }
  return result;
}

/// A function of one number that has no answer for a symbolic size.
Term real_function(const Call& call, auto function) {
  const auto real = [&function](double x, double /*zero*/) { return function(x); };
  const auto exact = [&function](const Size& x, const Size& /*zero*/) {
    return x.constant() ? function(static_cast<double>(*x.constant())) : Unknown();
  };
  return numeric(call.graph(), call[0], 0, exact, real);
}

Term square_root(const Call& call) {
  return real_function(call, [](double x) { return x < 0 ? Term(Unknown()) : std::sqrt(x); });
}

/// A tie goes to the even number, here and below.
Term nearest_integer(const Call& call) {
  const auto real = [](double x, double /*zero*/) {
    return std::fabs(x) < 0x1p63 ? Term(std::int64_t{std::llrint(x)}) : Unknown();
  };
  return numeric(
      call.graph(), call[0], 0, [](const Size& x, const Size& /*zero*/) { return x; }, real);
}

Term significant(const Call& call) {
  const auto* bits = call[1].get<std::int64_t>();
  if (bits == nullptr || *bits < 1 || *bits > std::numeric_limits<double>::digits)
    throw Misuse("from 1 to 53 bits", call[1], call.graph());
  return real_function(call, [kept = static_cast<int>(*bits)](double x) {
    int exponent = 0;
    const double fraction = std::frexp(x, &exponent);
    return Term(std::ldexp(std::nearbyint(std::ldexp(fraction, kept)), exponent - kept));
  });
}

Term absolute(const Call& call) {
  return numeric(
      call.graph(), call[0], 0, [](const Size& x, const Size& zero) { return max(x, zero - x); },
      [](double x, double /*zero*/) { return std::fabs(x); });
}

Term power(const Call& call) {
  const auto real = [](double base, double exponent) { return Term(std::pow(base, exponent)); };
  const auto exact = [&real](Size base, const Size& exponent) -> Term {
    const auto times = exponent.constant();
    if (!times || (*times < 0 && !base.constant())) return Unknown();
    if (*times < 0)
      return real(static_cast<double>(base.constant().value_or(0)), static_cast<double>(*times));
    Size result(1);
    for (std::int64_t left = *times; left > 0; left /= 2) {
      if (left % 2 == 1) result = result * base;
      if (left > 1) base = base * base;
    }
    return result;
  };
  return numeric(call.graph(), call[0], call[1], exact, real);
}

Term close_within(const Call& call) {
  const auto tolerance = to_real(call[2]);
  if (!tolerance) throw Misuse("a number", call[2], call.graph());
  return close(call.graph(), call[0], call[1], *tolerance);
}

/// A value that holds a number, whose content is therefore not known from its identity.
bool scalar_value(const Graph& graph, const Term& term) {
  return term.is<ValueId>() && is_number_type(graph.type(term.as<ValueId>()));
}

constexpr std::array kBuiltins = std::to_array<Builtin>({
    {"+", {kSummable, kSummable}, kNumber | kText | kList, add},
    {"-", {kArithmetic, kArithmetic}, kNumber, arithmetic<std::minus<>>},
    {"-", {kArithmetic}, kNumber, negate},
    {"*", {kArithmetic, kArithmetic}, kNumber, arithmetic<std::multiplies<>>},
    {"/", {kArithmetic, kArithmetic}, kNumber, divide},
    {"//",
     {kArithmetic, kArithmetic},
     kNumber,
     [](const Call& c) {
       return whole_division(
           c, [](const Size& a, const Size& b) { return floordiv(a, b); }, real_floordiv);
     }},
    {"%",
     {kArithmetic, kArithmetic},
     kNumber,
     [](const Call& c) {
       return whole_division(c, [](const Size& a, const Size& b) { return mod(a, b); }, real_mod);
     }},
    {"**", {kArithmetic, kArithmetic}, kNumber, power},
    {"abs", {kArithmetic}, kNumber, absolute},
    {"sqrt", {kArithmetic}, kNumber, square_root},
    {"round", {kArithmetic}, kNumber, nearest_integer},
    {"significant", {kArithmetic, kNumber}, kNumber, significant},
    {"close",
     {kAny, kAny},
     kTruth,
     [](const Call& c) { return close(c.graph(), c[0], c[1], kDefaultTolerance); }},
    {"close", {kAny, kAny, kNumber}, kTruth, close_within},
    {"is_number", {kAny}, kTruth, [](const Call& c) { return Term(is_number(c[0])); }, true},
    {"min",
     {kArithmetic, kArithmetic},
     kNumber,
     [](const Call& c) {
       return numeric(
           c.graph(), c[0], c[1], [](const Size& a, const Size& b) { return min(a, b); },
           std::ranges::min);
     }},
    {"max",
     {kArithmetic, kArithmetic},
     kNumber,
     [](const Call& c) {
       return numeric(
           c.graph(), c[0], c[1], [](const Size& a, const Size& b) { return max(a, b); },
           std::ranges::max);
     }},
    {"==", {kAny, kAny}, kTruth, [](const Call& c) { return equal(c.graph(), c[0], c[1]); }},
    {"!=",
     {kAny, kAny},
     kTruth,
     [](const Call& c) { return opposite(equal(c.graph(), c[0], c[1])); }},
    {"<",
     {kArithmetic, kArithmetic},
     kTruth,
     [](const Call& c) { return less(c.graph(), c[0], c[1]); }},
    {">",
     {kArithmetic, kArithmetic},
     kTruth,
     [](const Call& c) { return less(c.graph(), c[1], c[0]); }},
    {"<=",
     {kArithmetic, kArithmetic},
     kTruth,
     [](const Call& c) { return at_most(c.graph(), c[0], c[1]); }},
    {">=",
     {kArithmetic, kArithmetic},
     kTruth,
     [](const Call& c) { return at_most(c.graph(), c[1], c[0]); }},
    {"not", {kTruth}, kTruth, [](const Call& c) { return opposite(truth(c.graph(), c[0])); }},
    {"provable",
     {kTruth},
     kTruth,
     [](const Call& c) { return Term(truth(c.graph(), c[0]) == Term(true)); },
     true},
});

}  // namespace

Term equal(const Graph& graph, const Term& a, const Term& b) {
  if (a.is<Unknown>() || b.is<Unknown>()) return Unknown();
  if (a.is<List>() && b.is<List>()) return all_equal(graph, a.as<List>(), b.as<List>());
  if (a.is<TensorType>() && b.is<TensorType>()) {
    const auto& x = a.as<TensorType>();
    const auto& y = b.as<TensorType>();
    return both(x.dtype == y.dtype && x.device == y.device, all_equal(graph, x.shape, y.shape));
  }
  if (a == b && !a.is<double>()) return true;
  if (are_small(a, b)) return false;
  const auto number = [&graph](const Term& term) {
    return to_real(term) || term.is<Size>() || scalar_value(graph, term);
  };
  return number(a) && number(b) ? numeric(graph, a, b, size_equal, std::equal_to()) : false;
}

Term close(const Graph& graph, const Term& a, const Term& b, double tolerance) {
  const auto x = to_real(known_size(graph, a));
  const auto y = to_real(known_size(graph, b));
  if (!x || !y || std::isinf(*x) || std::isinf(*y)) return equal(graph, a, b);
  return std::fabs(*x - *y) <= tolerance * std::max(std::fabs(*x), std::fabs(*y));
}

std::span<const Builtin> arithmetic_builtins() { return kBuiltins; }

}  // namespace regraft::impl
