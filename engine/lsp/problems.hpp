// What is wrong with an open file.
#pragma once

#include <string>
#include <vector>

#include "lsp/snapshot.hpp"
#include "rewrite/rule_checker.hpp"

namespace regraft::impl::lsp {

struct Problem {
  Where where;
  Severity severity;
  /// With the hint.
  std::string message;
  /// Where the mistake is, if that is in another file.
  Location origin = {};
};

class ProblemFinder {
 public:
  /// What `regraft check` would say of the file, and the syntax errors after the first. An error in
  /// another file stands at the `use` that leads there, or else on the first line.
  std::vector<Problem> find(const Snapshot& snapshot);

 private:
  std::vector<Diagnostic> check(const Snapshot& snapshot);

  RuleChecker checker_;
  /// What the checker was made for.
  std::map<std::string, DocumentPtr> dialects_;
  std::map<std::string, std::string> options_;
};

}  // namespace regraft::impl::lsp
