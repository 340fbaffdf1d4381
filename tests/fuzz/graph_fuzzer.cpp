#include "fuzzing.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace regraft::impl::testing;
  static const auto rules =
      load("use simplify use device_guards use zero3", {{"world", "2"}, {"min_shard_bytes", "0"}});
  rewrite_or_refuse(std::string(data, data + size), *rules);
  return 0;
}
