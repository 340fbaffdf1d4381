#include "tools/junit.hpp"

#include <algorithm>

#include "ir/text.hpp"
#include "syntax/source.hpp"

namespace regraft::impl {
namespace {

/// XML can hold neither control characters nor bytes that are not UTF-8, which a file's name may
/// have.
std::string escaped(std::string_view raw) {
  Sources sources;
  std::string out;
  for (const char letter : sources.add({}, std::string(raw))) {
    switch (letter) {
      case '&': out += "&amp;"; break;
      case '<': out += "&lt;"; break;
      case '>': out += "&gt;"; break;
      case '"': out += "&quot;"; break;
      case '\n': out += letter; break;
      default: out += printable({&letter, 1});
    }
  }
  return out;
}

}  // namespace

std::string junit_xml(std::span<const TestFile> files) {
  std::string out = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"regraft\">\n";
  for (const auto& [file, results] : files) {
    const auto failures =
        std::ranges::count_if(results, [](const TestResult& r) { return !r.failure.empty(); });
    out += concat("  <testsuite name=\"", escaped(file), "\" tests=\"", results.size(),
                  "\" failures=\"", failures, "\">\n");
    for (const auto& [name, seconds, failure] : results) {
      out += concat("    <testcase classname=\"", escaped(file), "\" name=\"", escaped(name),
                    "\" time=\"", std::to_string(seconds), "\"");
      out += failure.empty() ? "/>\n"
                             : concat(">\n      <failure message=\"",
                                      escaped(failure.substr(0, failure.find('\n'))), "\">",
                                      escaped(failure), "</failure>\n    </testcase>\n");
    }
    out += "  </testsuite>\n";
  }
  return out + "</testsuites>\n";
}

}  // namespace regraft::impl
