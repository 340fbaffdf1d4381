// Runs the cases of `.cases` files. It writes nothing, but says what an update would write.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "rewrite/rule_set.hpp"
#include "tools/case_file.hpp"

namespace regraft::impl {

struct Verdict {
  /// Rendered, and empty if the case passed.
  std::vector<std::string> faults;
  std::string diff;
  /// What the case gave, if it would pass by expecting that.
  std::optional<std::string> update;
};

class Suite {
 public:
  /// For each rule file, its rules that no case has fired, and those that no case forbids.
  struct Gaps {
    std::vector<std::string> unfired, unopposed;
  };

  struct Hosting {
    /// Gives a model as the text of a graph file.
    std::function<std::string(const std::string&)> read_model;
    std::function<Oracle(std::shared_ptr<const Dialects>)> oracle;
  };

  Suite(std::filesystem::path standard_folder, Hosting host)
      : standard_folder_(std::move(standard_folder)), host_(std::move(host)) {}

  Verdict run(CaseFile& file, const Case& given);

  std::map<std::string, Gaps> gaps() const;
  /// Those of the rule files that have been loaded, each once.
  const std::set<std::string>& warnings() const { return warnings_; }

 private:
  struct Outcome;
  struct Coverage {
    bool fired = false, opposed = false;
  };

  std::shared_ptr<const RuleSet> load(CaseFile& file, const Case& given, Where input);
  Outcome attempt(CaseFile& file, const Case& given);
  void check_firings(CaseFile& file, const Case& given, const Outcome& outcome, Verdict& verdict);
  Coverage& coverage(const RuleSet& rules, const Rule& rule);

  std::filesystem::path standard_folder_;
  Hosting host_;
  std::map<std::pair<std::vector<std::string>, std::map<std::string, std::string>>,
           std::shared_ptr<const RuleSet>>
      loaded_;
  /// By file and rule.
  std::map<std::string, std::map<std::string, Coverage>> coverage_;
  std::set<std::string> warnings_;
};

}  // namespace regraft::impl
