// Calls of operators whose results are new terms.
//
// On whole operands, equal calls give equal results. On divided ones, a call is looked up among the
// original's: if the operator's `axes` divide one of those into just these operands, they also tell
// which part of its results this one gives.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <functional>
#include <optional>
#include <vector>

#include "proof/domain.hpp"

namespace regraft::impl::proof {

struct Invocation {
  /// What an argument holds beside values.
  struct Literal {
    Key key{Form::constant};
    AxisSet varies = 0;
    /// If it is a list of sizes.
    std::optional<Shape> sizes = {};
  };

  /// The operator, the kinds of number that it takes and gives, and the hidden state that it finds.
  TermId head;
  /// One for each parameter.
  std::vector<Literal> literals = {};
  std::vector<Placed> operands = {};
  /// The parameter that each operand belongs to.
  std::vector<std::size_t> parameters = {};
  std::vector<Shape> results = {};
  Linearity linearity = {};
  /// What the operator's `axes` gives.
  std::function<Term()> axes = {};
  /// A parameter, and another literal for it with which the call gives the same.
  std::optional<std::pair<std::size_t, Literal>> regardless = {};
};

class Calls {
 public:
  explicit Calls(Domain& domain) : domain_(domain) {}

  /// All of the call but its operands.
  TermId function(const Invocation& call);
  std::vector<Placed> results(Invocation call);
  /// The calls so far were the original's.
  void close() { closed_ = true; }

 private:
  struct Whole {
    Invocation call;
    std::vector<Placed> results;
    std::optional<Term> axes = {};
  };

  std::optional<std::vector<Placed>> attempt(Invocation call);
  TermId intern(const Invocation& call);
  std::vector<Placed> on_whole(const Invocation& call);
  std::optional<std::vector<Placed>> on_parts(const Invocation& call, const Placed& inherited,
                                              Whole& whole);

  Domain& domain_;
  /// By the head and the operands' terms.
  boost::unordered_flat_map<std::vector<TermId>, std::vector<Whole>> originals_;
  /// For a call that gives what another does, the other's term.
  boost::unordered_flat_map<TermId, TermId> twins_;
  bool closed_ = false;
};

}  // namespace regraft::impl::proof
