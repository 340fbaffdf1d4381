// Symbolic integers, kept as polynomials in a normal form so that equal sizes compare equal.
//
// Symbols stand for non-negative integers. What is not a polynomial, such as floordiv(s0, 2),
// becomes an opaque factor named by its own text.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace regraft::impl {

/// Overflow, division by zero, or an expression past the size limit.
struct ArithmeticError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Gives the number that a symbol stands for, if that is known.
using SymbolValues = std::function<std::optional<std::int64_t>(const std::string&)>;

class Size {
 public:
  explicit Size(std::int64_t constant = 0);
  static Size symbol(std::string name);
  /// Applies floordiv, mod, min or max. Gives nothing for any other name.
  static std::optional<Size> call(std::string_view function, const Size& a, const Size& b);

  std::optional<std::int64_t> constant() const;
  std::optional<std::int64_t> evaluate(const SymbolValues& values) const;
  /// Its value in any arithmetic: `number(integer)`, `symbol(name)` and `apply(function, a, b)`
  /// give the parts, which are then added and multiplied.
  template <class T>
  T fold(const auto& number, const auto& symbol, const auto& apply) const {
    T sum = number(0);
    for (const auto& [product, coefficient] : coefficients_) {
      T term = number(coefficient);
      for (const Factor& factor : product) {
        const auto part = [&](std::size_t i) {
          return factor.arguments->at(i).template fold<T>(number, symbol, apply);
        };
        term = term * (factor.arguments ? apply(factor.function(), part(0), part(1))
                                        : symbol(factor.text));
      }
      sum = sum + term;
    }
    return sum;
  }
  bool provably_nonnegative() const;
  std::string text() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  /// Rounds towards negative infinity, as Python does.
  friend Size floordiv(const Size& a, const Size& b);
  friend Size mod(const Size& a, const Size& b);
  friend Size min(const Size& a, const Size& b);
  friend Size max(const Size& a, const Size& b);
  friend bool operator==(const Size&, const Size&) = default;

 private:
  struct Factor {
    std::string text;
    bool nonnegative;
    /// The two arguments of an opaque factor, whose text starts with its function.
    std::shared_ptr<const std::vector<Size>> arguments = {};

    std::string function() const { return text.substr(0, text.find('(')); }
    auto operator<=>(const Factor& other) const { return text <=> other.text; }
    bool operator==(const Factor& other) const { return text == other.text; }
  };
  /// Sorted. The empty product is the constant term.
  using Product = std::vector<Factor>;

  static Size opaque(std::string_view function, const Size& a, const Size& b, bool nonnegative);
  std::optional<Size> divided_exactly(const Size& divisor) const;
  void add(const Product& product, std::int64_t coefficient);

  std::map<Product, std::int64_t> coefficients_;  // never holds a zero
};

}  // namespace regraft::impl
