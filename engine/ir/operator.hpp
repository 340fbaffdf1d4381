// What a dialect says about an operator. This is all that the engine knows of one.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "ir/term.hpp"

namespace regraft::impl {

/// What one argument or result may be, such as `Tensor(a!)`, `int[]?` or `ptr<i32>`.
struct Kind {
  Word base;
  /// Arguments and results with the same non-empty label may share storage.
  std::string alias = {};
  bool written = false;
  bool optional_items = false;
  bool list = false;
  bool optional = false;
  friend bool operator==(const Kind&, const Kind&) = default;
};

/// `Dim` counts in the rank of the first tensor argument, and `NewDim` in one more.
inline bool is_dimension(const Kind& kind) {
  return kind.base.name == "Dim" || kind.base.name == "NewDim";
}

struct Parameter {
  Kind kind;
  std::string name;
  std::optional<Term> fallback = {};
  bool keyword_only = false;
  friend bool operator==(const Parameter&, const Parameter&) = default;
};

struct Traits {
  /// It does nothing beyond what its signature says.
  bool pure = false;
  /// Its first two arguments may swap while the others have their defaults.
  bool commutative = false;
  /// Its results always share their argument's storage, whose elements it does not read.
  bool view = false;
  /// Whether it works, or what it gives, depends on the strides of its arguments.
  bool strided = false;
  /// Its result is unfinished until one operator that `waits` has taken it.
  bool async = false;
  bool waits = false;
  /// All ranks must run it, in the same order.
  bool collective = false;
  /// A collective that combines the ranks' values, and one that then leaves each rank a part.
  bool reduces = false, scatters = false;
  /// It frees the storage of its argument.
  bool releases = false;
  /// It copies its arguments as it starts, so their memory may go before its wait.
  bool buffered = false;
  /// Its results may be kept from one step to the next, so they take memory all the time.
  bool persists = false;
  /// Its results lie outside their device's memory, and take none of it.
  bool offloads = false;
  /// Its result has the strides of its first argument, even where those are not known.
  bool mirrors = false;
  /// Its last argument lists the values that its graphs take, unchanged, as their last inputs.
  bool captures = false;
  /// The classes of hidden state that it changes, and those that it only reads.
  std::vector<std::string> effects = {};
  std::vector<std::string> reads = {};
  friend bool operator==(const Traits&, const Traits&) = default;
};

struct TraitFlag {
  std::string_view name;
  bool Traits::* member;
};
std::span<const TraitFlag> trait_flags();

/// Every role but `call` belongs to one built-in operator that gives a graph its structure.
enum class Role : std::uint8_t { call, param, input, constant, output, boundary, grad };

struct Operator {
  std::string name;
  std::vector<Parameter> parameters = {};
  std::vector<Kind> results = {};
  Traits traits = {};
  Role role = Role::call;
  /// Declared by a standard dialect, so graph files need not repeat the declaration.
  bool standard = false;
  /// Dense within one `Dialects`.
  std::uint32_t id = 0;

  /// Nothing was declared about its effects, so it is taken to have them all.
  bool opaque() const { return !traits.pure && traits.effects.empty(); }
  bool has_effects() const { return opaque() || !traits.effects.empty(); }
  bool affects(std::string_view effect) const;
  bool reads(std::string_view effect) const;
  /// Whether it writes or frees an argument.
  bool mutates() const;
  /// Whether a node of it can go once its results are unused.
  bool removable() const;
  /// Whether its number of results varies.
  bool variadic() const;
  const Kind& result_kind(std::size_t index) const;
};

/// A call that does not fit the signature. `argument` is the index of the one at fault, if any is.
struct CallError : std::runtime_error {
  CallError(const std::string& message, std::optional<std::size_t> at, std::string advice)
      : std::runtime_error(message), argument(at), hint(std::move(advice)) {}
  std::optional<std::size_t> argument;
  std::string hint;
};

/// For each parameter, the index of the argument given for it. `labels` holds each argument's name,
/// which is empty for a positional one. With `partial`, required parameters may stay unfilled.
std::vector<std::optional<std::size_t>> bind_arguments(const Operator& op,
                                                       std::span<const std::string_view> labels,
                                                       bool partial = false);

/// The one spelling of an argument: an integer given for a `float` becomes a float.
Term normalized(const Kind& kind, Term argument);

std::string to_string(const Kind& kind);
/// The declaration as it follows `op` in a file.
std::string to_string(const Operator& op);

}  // namespace regraft::impl
