// Sizes as a proof needs them: products, which can be multiplied and divided exactly.
#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/module.hpp"
#include "proof/mesh.hpp"

namespace regraft::impl::proof {

/// An integer times a product of symbols. Each symbol is a prime, so such a product is one number.
struct Extent {
  std::int64_t count = 1;
  std::uint64_t symbols = 1;

  friend bool operator==(Extent, Extent) = default;
};

inline constexpr Extent kNone{0};
inline constexpr Extent kOne{1};

using Shape = boost::container::small_vector<Extent, 4>;

/// Throws an `ArithmeticError` if it overflows.
Extent operator*(Extent a, Extent b);
/// Nothing unless `b` divides `a` whatever the symbols stand for.
std::optional<Extent> quotient(Extent a, Extent b);
Extent common_divisor(Extent a, Extent b);
/// A total order, in which a multiple is the larger.
bool smaller(Extent a, Extent b);
/// Of the sizes before `end`, or of all.
Extent product(const Shape& shape, std::size_t end = SIZE_MAX);

/// Turns the sizes of graphs into extents. A sum or a rounded quotient becomes a symbol of its own.
class Symbols {
 public:
  /// From now on each symbol is a multiple of all that the module's types divide it by, and the
  /// original's do not. Parts of it are then exact.
  void assume_divisible(const Module& rewritten, const Module& original);
  const std::map<std::string, std::int64_t>& multiples() const { return multiples_; }

  /// The term must be an integer or a size. A new symbol may differ along `varies`.
  Extent extent(const Term& size, AxisSet varies);
  AxisSet varies(Extent extent) const;
  /// With repetitions.
  std::vector<std::uint64_t> factors(Extent extent) const;

 private:
  struct Polynomial;
  struct Symbol {
    std::uint64_t prime;
    AxisSet varies;
  };

  Extent named(const std::string& name, AxisSet varies);
  Extent factored(const Polynomial& sum, AxisSet varies);

  std::map<std::string, std::int64_t> multiples_;
  std::map<std::string, std::uint64_t> primes_;
  std::vector<Symbol> symbols_;
  boost::unordered_flat_map<Term, Extent> known_;
};

}  // namespace regraft::impl::proof
