#include "fuzzing.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return regraft::impl::testing::fuzz_file("in.rules", R"(use "in.rules")", data, size);
}
