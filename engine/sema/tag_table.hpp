// What the loaded files say of tags, so that a misspelt one is not silently absent.
//
// A host may put any tag on its graphs, so each finding is a warning.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "eval/program.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl {

class TagTable {
 public:
  /// Throws a `Fault` if the tag already has another type.
  void declare(const ast::TagDeclaration& syntax);
  void note_read(const std::string& name, Where where) { reads_.emplace_back(name, where); }
  void note_set(const std::string& name, Where where) { set_.try_emplace(name, where); }

  /// If the tag is declared, and can never hold what the code gives.
  std::optional<Fault> misfit(const std::string& name, const Code& value) const;
  /// Each read of a tag that nothing declares or sets, and each tag that is only set and looks
  /// like a declared one.
  std::vector<Fault> misspellings() const;

 private:
  struct Type {
    Sort sort = sort::kText;
    /// If there are any, it holds one of them.
    std::vector<std::string> words = {};

    bool operator==(const Type&) const = default;
  };

  std::map<std::string, Type> declared_;
  std::map<std::string, Where> set_;
  std::vector<std::pair<std::string, Where>> reads_;
};

}  // namespace regraft::impl
