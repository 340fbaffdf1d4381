#include <cstdint>

#include "syntax/source.hpp"
#include "workbench/cases.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  regraft::Sources sources;
  try {
    regraft::read_cases(sources.add("in.cases", std::string(data, data + size)));
  } catch (const regraft::Fault& fault) {
    render(sources.diagnose(fault));
  }
  return 0;
}
