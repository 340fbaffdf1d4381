#include "tools/cases.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "ir/text.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl {
namespace {

constexpr std::array<std::string_view, 5> kSectionNames{"", "input", "expected", "unchanged",
                                                        "error"};

/// The line without its comment.
Where content(Where line) {
  line = trimmed(line);
  return line.starts_with('#')
             ? line.substr(0, 0)
             : trimmed(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
}

/// What comes before the separator and what comes after it, if that is there.
std::pair<Where, Where> divided(Where text, std::string_view separators) {
  const std::size_t at = std::min(text.find_first_of(separators), text.size());
  return {trimmed(text.substr(0, at)), trimmed(text.substr(std::min(at + 1, text.size())))};
}

void add_items(std::vector<Where>& items, Where list) {
  while (!list.empty()) {
    const auto [item, rest] = divided(list, ",");
    if (item.empty()) throw Fault(list.substr(0, 1), "expected a name before this comma");
    items.push_back(item);
    list = rest;
  }
}

class Reader {
 public:
  std::vector<Case> read(Where text) && {
    bool versioned = false;
    for (const Where line : split_lines(text)) {
      const Where words = content(line);
      if (words.empty()) continue;
      if (!std::exchange(versioned, true)) {
        check_version(words);
      } else if (words.starts_with("===")) {
        begin_case(trimmed(line));
      } else if (words.starts_with("---")) {
        begin_section(words, line);
      } else if (section_ != nullptr) {
        add_line(line);
      } else {
        add_setting(words);
      }
      current().end = line.substr(line.size());
    }
    if (cases_.empty()) {
      throw Fault(text.substr(0, 0), "this file holds no case",
                  "a case starts with a line '=== NAME'");
    }
    std::ranges::for_each(cases_, check_complete);
    return std::move(cases_);
  }

 private:
  Case& current() { return cases_.empty() ? defaults_ : cases_.back(); }

  static void check_version(Where line) {
    const auto [word, number] = divided(line, " \t");
    if (word != "regraft")
      throw Fault(line, concat("a file of cases starts with 'regraft ", kGraphFormat, "'"));
    if (number != kGraphFormat) {
      throw Fault(line, concat("this file has format ", printable(number),
                               ", but this regraft reads format ", kGraphFormat));
    }
  }

  void begin_case(Where line) {
    const Where name = trimmed(line.substr(std::min(line.find_first_not_of('='), line.size())));
    if (name.empty()) throw Fault(line, "this case has no name");
    if (!names_.insert(name).second) throw Fault(name, "this file already has a case of this name");
    cases_.push_back(defaults_);
    cases_.back().name = name;
    section_ = nullptr;
    own_sets_ = false;
  }

  void begin_section(Where words, Where line) {
    const auto [name, file] =
        divided(trimmed(words.substr(std::min(words.find_first_not_of('-'), words.size()))), " \t");
    const auto* found = std::find(kSectionNames.begin() + 1, kSectionNames.end(), name);
    if (found == kSectionNames.end()) {
      throw Fault(words, "unknown section",
                  "the sections are " + join(std::span(kSectionNames).subspan(1)));
    }
    const auto kind = static_cast<Section::Kind>(found - kSectionNames.begin());
    if (cases_.empty() && kind != Section::Kind::input) {
      throw Fault(words, "this belongs in a case", "a case starts with a line '=== NAME'");
    }
    section_ = kind == Section::Kind::input ? &current().input : &current().expectation;
    const bool inherited =
        !cases_.empty() && section_->heading.data() == defaults_.input.heading.data();
    if (section_->kind != Section::Kind::missing && !inherited) {
      throw Fault(words, kind == Section::Kind::input ? "this case already has an input"
                                                      : "this case already has an expectation");
    }
    if (!file.empty() && kind == Section::Kind::unchanged)
      throw Fault(file, "'unchanged' takes no file");
    *section_ = {kind, words, file, line.substr(line.size())};
  }

  void add_line(Where line) {
    if (!section_->file.empty() || section_->kind == Section::Kind::unchanged) {
      throw Fault(trimmed(line), concat("nothing may follow '", section_->heading, "'"),
                  "settings come before a case's first section");
    }
    section_->block = Where(section_->block.begin(), line.end());
  }

  void add_setting(Where line) {
    const auto [key, value] = divided(line, ":");
    if (key != "rules" && key != "option" && key != "fires" && key != "never") {
      throw Fault(key, "expected a setting, '--- SECTION' or '=== CASE'",
                  "the settings are rules:, option:, fires: and never:");
    }
    if (value.empty()) throw Fault(line, concat("expected ':' and a value after '", key, "'"));
    if (key == "option") {
      if (value.find('=') == Where::npos) throw Fault(value, "write NAME=VALUE");
      const auto [name, given] = divided(value, "=");
      current().options[std::string(name)] = given;
    } else if (key == "rules") {
      if (!std::exchange(own_sets_, true)) current().sets.clear();
      add_items(current().sets, value);
    } else {
      add_items(key == "fires" ? current().fires : current().never, value);
    }
  }

  static void check_complete(const Case& given) {
    if (given.input.file.empty() && given.input.block.empty()) {
      throw Fault(given.name, "this case has no input",
                  "add '--- input FILE', or '--- input' and a graph");
    }
    if (given.sets.empty())
      throw Fault(given.name, "this case has no rules", "add 'rules: SET, …'");
  }

  Case defaults_;
  std::vector<Case> cases_;
  std::set<Where> names_;
  Section* section_ = nullptr;
  bool own_sets_ = false;
};

}  // namespace

std::vector<Case> read_cases(Where text) { return Reader().read(text); }

}  // namespace regraft::impl
