#include "fuzzing.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return regraft::impl::testing::fuzz_file("in.ops", R"(use "in.ops")", data, size);
}
