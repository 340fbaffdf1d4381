#include "comm/comm_context.hpp"

namespace regraft::impl::runtime {

Transport& CommContext::group(const std::string& name) const {
  static const std::shared_ptr<Transport> alone = local_transport();
  const bool flat = !groups.contains("replicate");
  if (name == "data") return flat ? *alone : group("replicate");
  if (name == "model") return group(flat ? "all" : "shard");
  const auto found = groups.find(name);
  TORCH_CHECK(found != groups.end(), "these ranks have no group \"", name, "\"");
  return *found->second;
}

Transport& CommContext::group(const std::string& name, std::int64_t size) const {
  Transport& found = group(name);
  TORCH_CHECK(size == found.size(), "the graph was planned for ", size, " ranks, but runs on ",
              found.size());
  return found;
}

}  // namespace regraft::impl::runtime
