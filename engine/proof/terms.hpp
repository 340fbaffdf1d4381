// What graphs compute, as terms that are numbered so that equal ones have one number.
//
// A term is a flat array of real numbers. Factors that all its elements share stay outside it, in
// a scale, so that they pass through whatever is linear.
#pragma once

#include <boost/container/small_vector.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "proof/layout.hpp"

namespace regraft::impl::proof {

using TermId = std::uint32_t;

/// These two have as many elements as are asked of them.
inline constexpr TermId kZeros = 0;
inline constexpr TermId kOnes = 1;

/// A product of powers of primes and of other terms' first elements. Nothing in it is rounded.
struct Scale {
  using Power = std::pair<TermId, std::int64_t>;

  bool negative = false;
  /// By term. No exponent is 0.
  boost::container::small_vector<Power, 2> powers = {};

  static Scale of(TermId term) { return {false, {{term, 1}}}; }
  Scale to_the(std::int64_t exponent) const;

  friend Scale operator*(const Scale& a, const Scale& b);
  friend Scale operator/(const Scale& a, const Scale& b) { return a * b.to_the(-1); }
  friend bool operator==(const Scale&, const Scale&) = default;
};

/// An order that multiplying both sides by one scale keeps.
bool precedes(const Scale& a, const Scale& b);

/// A tensor on each rank: the scale times the term's elements as the layout picks them.
struct View {
  Scale scale = {};
  TermId term = kOnes;
  Layout layout = {};

  friend bool operator==(const View&, const View&) = default;
};

enum class Form : std::uint8_t {
  constant,     // zeros, ones, a prime, a symbol or a literal
  leaf,         // a parameter, an input, or hidden state as the step finds it
  call,         // a result of an operator on whole operands
  elementwise,  // the same, element by element
  sum,
  product,
  total,     // the sum over the ranks of some axes
  gathered,  // made of what several ranks each have for themselves
  opaque,    // something that only equals itself
};

/// All that makes a term what it is.
class Key {
 public:
  explicit Key(Form form) : words_{static_cast<std::uint64_t>(form)} {}

  Form form() const { return static_cast<Form>(words_[0]); }
  const std::vector<std::uint64_t>& words() const { return words_; }

  Key& operator<<(std::integral auto number) {
    words_.push_back(static_cast<std::uint64_t>(number));
    return *this;
  }
  Key& operator<<(Extent extent) { return *this << extent.count << extent.symbols; }
  Key& operator<<(const Shape& shape);
  Key& operator<<(const Scale& scale);
  Key& operator<<(const Layout& layout);
  Key& operator<<(const View& view) { return *this << view.scale << view.term << view.layout; }
  Key& operator<<(const Key& other);

 private:
  std::vector<std::uint64_t> words_;
};

struct Fraction {
  std::int64_t numerator = 1, denominator = 1;
};

class Terms {
 public:
  Terms();

  /// `varies` has the axes along which ranks may have different such terms.
  TermId intern(const Key& key, AxisSet varies);
  /// A number for a name or any other literal.
  TermId literal(const Term& literal);
  /// Starts the key of an opaque term with what kind of thing it is.
  Key opaque(const char* kind) { return Key(Form::opaque) << literal(kind); }

  std::size_t size() const { return entries_.size(); }
  Form form(TermId term) const { return entries_[term].form; }
  AxisSet varies(TermId term) const { return entries_[term].varies; }
  AxisSet varies(const Scale& scale) const;
  AxisSet varies(const View& view) const { return varies(view.term) | varies(view.scale); }

  /// The number must not be 0.
  Scale scale(std::int64_t number);
  Scale scale(double number);
  /// Nothing for a scale with other factors than primes, or for a huge one.
  std::optional<Fraction> fraction(const Scale& scale) const;

 private:
  struct Entry {
    Form form;
    AxisSet varies;
    /// The integer that it is, or 0.
    std::int64_t number = 0;
  };

  std::vector<Entry> entries_;
  boost::unordered_flat_map<std::vector<std::uint64_t>, TermId> ids_;
  boost::unordered_flat_map<Term, TermId> literals_;
};

/// The one spelling of a view in which a single element stands everywhere: it joins the scale.
View settled(View view);

}  // namespace regraft::impl::proof
