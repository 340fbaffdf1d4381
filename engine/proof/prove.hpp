// Proves that the ranks which run a rewritten step together compute the original one.
//
// Both are followed with one table of terms, so that equal values get equal terms, and then their
// ends are compared. Ranks are never listed: an axis is a digit in a layout, or a bit in a set.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rewrite/rewrite.hpp"

namespace regraft::impl::proof {

/// A module as it was read, with all that is needed to rewrite it.
struct Unwritten {
  Module module;
  std::shared_ptr<const RuleSet> rules;
  RewriteSettings settings = {};
};

/// Reads the same text each time, and loads the same sets with these options besides.
using ReadWith = std::function<Unwritten(const std::map<std::string, std::string>& options)>;

struct Verdict {
  /// The error and its notes, or nothing if it is proved.
  std::vector<Diagnostic> doubts;
  /// What was proved, and on which conditions.
  std::string summary = {};
};

/// Throws an `Error` for bad input, and where a rule raises one.
Verdict prove(const ReadWith& read);

}  // namespace regraft::impl::proof
