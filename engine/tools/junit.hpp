// Test results in the XML that CI services read.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace regraft::impl {

struct TestResult {
  std::string name;
  double seconds = 0;
  /// Empty if it passed. The first line sums it up.
  std::string failure;
};

struct TestFile {
  std::string name;
  std::vector<TestResult> results;
};

std::string junit_xml(std::span<const TestFile> files);

}  // namespace regraft::impl
