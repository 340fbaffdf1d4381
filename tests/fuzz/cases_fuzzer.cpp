#include <cstdint>

#include "syntax/source.hpp"
#include "tools/cases.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  regraft::impl::Sources sources;
  try {
    regraft::impl::read_cases(sources.add("in.cases", std::string(data, data + size)));
  } catch (const regraft::impl::Fault& fault) {
    render(sources.diagnose(fault));
  }
  return 0;
}
