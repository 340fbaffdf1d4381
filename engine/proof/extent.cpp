#include "proof/extent.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "ir/text.hpp"

namespace regraft::impl::proof {
namespace {

void require_no_overflow(bool overflowed) {
  if (overflowed) throw ArithmeticError("a size does not fit in 64 bits");
}

/// For each symbol of a size, what it must be a multiple of for no quotient to be rounded.
struct Divisors {
  std::map<std::string, std::int64_t> of;
  std::int64_t constant = 0;

  friend Divisors operator+(Divisors a, const Divisors& b) {
    for (const auto& [symbol, divisor] : b.of) a.add(symbol, divisor);
    a.constant += b.constant;
    return a;
  }
  friend Divisors operator*(const Divisors& a, const Divisors& b) { return {(a + b).of}; }

  void add(const std::string& symbol, std::int64_t divisor) {
    std::int64_t& known = of.try_emplace(symbol, 1).first->second;
    known = (Extent{known / std::gcd(known, divisor)} * Extent{divisor}).count;
  }
};

Divisors divisors_of(const Size& size) {
  return size.fold<Divisors>([](std::int64_t number) { return Divisors{{}, number}; },
                             [](const std::string& symbol) { return Divisors{{{symbol, 1}}}; },
                             [](const std::string& function, Divisors a, const Divisors& b) {
                               if (function != "floordiv" || !b.of.empty() || b.constant < 1)
                                 return a * b;
                               for (auto& [symbol, divisor] : a.of)
                                 divisor = (Extent{divisor} * Extent{b.constant}).count;
                               return Divisors{a.of};
                             });
}

void each_symbolic_size(const Module& module, const auto& visit) {
  std::set<const Term*> seen;
  for (const Graph& graph : module.graphs) {
    for (const NodeId node : graph.nodes()) {
      for (const ValueId value : graph.results(node)) {
        const auto* tensor = graph.type(value).get<TensorType>();
        if (tensor == nullptr || !seen.insert(&graph.type(value)).second) continue;
        for (const Term& size : tensor->shape) {
          if (size.is<Size>()) visit(size.as<Size>());
        }
      }
    }
  }
}

}  // namespace

Extent operator*(Extent a, Extent b) {
  Extent result;
  require_no_overflow(__builtin_mul_overflow(a.count, b.count, &result.count) ||
                      __builtin_mul_overflow(a.symbols, b.symbols, &result.symbols));
  return result.count == 0 ? kNone : result;
}

std::optional<Extent> quotient(Extent a, Extent b) {
  if (b.count <= 0) return std::nullopt;
  if (a == kNone) return kNone;
  if (a.count % b.count != 0 || a.symbols % b.symbols != 0) return std::nullopt;
  return Extent{a.count / b.count, a.symbols / b.symbols};
}

Extent common_divisor(Extent a, Extent b) {
  return {std::gcd(a.count, b.count), std::gcd(a.symbols, b.symbols)};
}

bool smaller(Extent a, Extent b) {
  const auto rank = [](Extent x) {
    return std::pair(static_cast<__int128>(x.count) * x.symbols, x.count);
  };
  return rank(a) < rank(b);
}

Extent product(const Shape& shape, std::size_t end) {
  Extent all = kOne;
  for (std::size_t d = 0; d < std::min(end, shape.size()); ++d) all = all * shape[d];
  return all;
}

struct Symbols::Polynomial {
  /// From a product of symbols to its coefficient, which is not 0.
  std::map<std::uint64_t, std::int64_t> terms;

  explicit Polynomial(Extent term = kNone) { add(term); }

  void add(Extent term) {
    std::int64_t& count = terms[term.symbols];
    require_no_overflow(__builtin_add_overflow(count, term.count, &count));
    if (count == 0) terms.erase(term.symbols);
  }
  friend Polynomial operator+(Polynomial a, const Polynomial& b) {
    for (const auto& [symbols, count] : b.terms) a.add({count, symbols});
    return a;
  }
  friend Polynomial operator*(const Polynomial& a, const Polynomial& b) {
    Polynomial result;
    for (const auto& [left, m] : a.terms) {
      for (const auto& [right, n] : b.terms) result.add(Extent{m, left} * Extent{n, right});
    }
    return result;
  }
  std::optional<Polynomial> over(Extent divisor) const {
    Polynomial result;
    for (const auto& [symbols, count] : terms) {
      const auto part = quotient({count, symbols}, divisor);
      if (!part) return std::nullopt;
      result.add(*part);
    }
    return result;
  }
  std::string text() const {
    return join(terms, "+", [](const auto& term) { return concat(term.second, "*", term.first); });
  }
};

void Symbols::assume_divisible(const Module& rewritten, const Module& original) {
  std::set<std::string> models;
  each_symbolic_size(original, [&](const Size& size) { models.insert(size.text()); });
  Divisors all{multiples_};
  each_symbolic_size(rewritten, [&](const Size& size) {
    if (!models.contains(size.text())) all = all + divisors_of(size);
  });
  std::erase_if(all.of, [](const auto& entry) { return entry.second == 1; });
  multiples_ = std::move(all.of);
}

Extent Symbols::extent(const Term& size, AxisSet varies) {
  if (const auto* number = size.get<std::int64_t>()) return {*number};
  if (const auto found = known_.find(size); found != known_.end()) return found->second;
  const auto sum = size.as<Size>().fold<Polynomial>(
      [](std::int64_t number) { return Polynomial({number}); },
      [&](const std::string& symbol) {
        const auto multiple = multiples_.find(symbol);
        return Polynomial(named(symbol, varies) *
                          Extent{multiple == multiples_.end() ? 1 : multiple->second});
      },
      [&](const std::string& function, const Polynomial& a, const Polynomial& b) {
        if ((function == "floordiv" || function == "mod") && b.terms.size() == 1) {
          if (auto exact = a.over(factored(b, varies)))
            return function == "mod" ? Polynomial() : *std::move(exact);
        }
        return Polynomial(named(concat(function, "(", a.text(), ",", b.text(), ")"), varies));
      });
  return known_[size] = factored(sum, varies);
}

Extent Symbols::factored(const Polynomial& sum, AxisSet varies) {
  if (sum.terms.empty()) return kNone;
  Extent shared{sum.terms.begin()->second, sum.terms.begin()->first};
  if (sum.terms.size() == 1) return shared;
  for (const auto& [symbols, count] : sum.terms) shared = common_divisor(shared, {count, symbols});
  return shared * named(sum.over(shared)->text(), varies);
}

Extent Symbols::named(const std::string& name, AxisSet varies) {
  const auto [entry, added] = primes_.try_emplace(name);
  if (added) {
    std::uint64_t next = symbols_.empty() ? 2 : symbols_.back().prime + 1;
    while (std::ranges::any_of(symbols_, [&](Symbol known) { return next % known.prime == 0; }))
      ++next;
    symbols_.push_back({next, varies});
    entry->second = next;
  }
  return {1, entry->second};
}

AxisSet Symbols::varies(Extent extent) const {
  AxisSet all = 0;
  for (std::size_t i = 0; i < symbols_.size() && symbols_[i].prime <= extent.symbols; ++i) {
    if (extent.symbols % symbols_[i].prime == 0) all |= symbols_[i].varies;
  }
  return all;
}

std::vector<std::uint64_t> Symbols::factors(Extent extent) const {
  std::vector<std::uint64_t> all;
  for (std::size_t i = 0; extent.symbols > 1; ++i) {
    for (; extent.symbols % symbols_[i].prime == 0; extent.symbols /= symbols_[i].prime)
      all.push_back(symbols_[i].prime);
  }
  return all;
}

}  // namespace regraft::impl::proof
