#include "tools/case_file.hpp"

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>

#include "ir/text.hpp"
#include "rewrite/rule_set.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl {
namespace {

namespace fs = std::filesystem;

bool has_version(Where block) {
  for (const Where line : split_lines(block)) {
    const Where words = trimmed(line);
    if (!words.empty() && !words.starts_with('#')) return words.starts_with("regraft");
  }
  return false;
}

}  // namespace

bool is_model(const fs::path& path) { return boost::iequals(path.extension().string(), ".onnx"); }

CaseFile::CaseFile(fs::path path) : path_(std::move(path)), text_(sources_.read(path_)) {
  try {
    cases_ = read_cases(text_);
  } catch (const Fault& fault) {
    throw Error(sources_.diagnose(fault));
  }
  for (const Case& given : cases_) {
    const Where file = given.expectation.file;
    if (is_model(file))
      throw Error(sources_.diagnose({file, "an expectation is text, and cannot be a model"}));
    if (file.empty() || given.input.file.empty()) continue;
    if (std::error_code missing;
        fs::equivalent(resolve(file), resolve(given.input.file), missing)) {
      throw Error(sources_.diagnose(
          {file, "an update would overwrite the input", "write '--- unchanged'"}));
    }
  }
}

Where CaseFile::content(const Section& section) {
  if (!section.file.empty()) return sources_.read(resolve(section.file));
  if (section.kind == Section::Kind::error) return section.block;
  const auto lines =
      static_cast<std::size_t>(std::count(text_.begin(), section.block.begin(), '\n'));
  // The version takes the place of the section's heading.
  const std::string version = has_version(section.block) ? "" : concat("regraft ", kGraphFormat);
  return sources_.add(path_, concat(version, "\n", section.block), lines);
}

std::vector<std::string> CaseFile::sets(const Case& given) const {
  std::vector<std::string> all;
  all.reserve(given.sets.size());
  for (const Where set : given.sets)
    all.push_back(is_path(set) ? resolve(set).string() : std::string(set));
  return all;
}

void CaseFile::expect(const Case& given, std::string text) {
  expectations_[&given] = std::move(text);
}

std::map<fs::path, std::string> CaseFile::updates() {
  std::map<fs::path, std::string> files;
  std::string text;
  const char* copied = text_.begin();
  for (const auto& [given, actual] : expectations_) {
    const Section& section = given->expectation;
    if (!section.file.empty()) {
      const fs::path path = resolve(section.file);
      std::error_code missing;
      files[path] =
          fs::exists(path, missing) ? sources_.saved_like(sources_.read(path), actual) : actual;
      continue;
    }
    const bool absent = section.kind == Section::Kind::missing;
    const Where old = absent ? given->end : section.block;
    text.append(copied, old.begin());
    if (!text.ends_with('\n')) text += '\n';
    if (absent) text += "--- expected\n";
    text += section.kind == Section::Kind::error ? actual : actual.substr(actual.find('\n') + 1);
    copied = old.end();
  }
  if (copied != text_.begin())
    files[path_] = sources_.saved_like(text_, text.append(copied, text_.end()));
  return files;
}

}  // namespace regraft::impl
