// One rank's part in a job: all that outlives the run of a graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/transport.hpp"

namespace regraft::impl::runtime {

/// Those of a mesh's axes that a collective's `group` names. docs/parallelism.md describes groups.
std::vector<std::string> spanned_axes(std::vector<std::string> axes, const std::string& group);

struct CommContext {
  /// By the axes that each spans, in the mesh's order and between commas, or "all".
  std::map<std::string, std::shared_ptr<Transport>> groups;
  /// By parameter: what comm.all_gather_once has gathered, and what comm.defer has added up.
  std::map<std::string, at::Tensor> gathered = {}, deferred = {};
  /// If set, the streams of a graph that uses no GPU are threads, with this seed.
  std::optional<std::uint64_t> thread_seed = {};
  /// Of the mesh.
  std::vector<std::string> axes = {"shard"};

  /// By a collective's `group`. Throws if there is no such group.
  Transport& group(const std::string& name) const;
  /// Also throws unless it has that size.
  Transport& group(const std::string& name, std::int64_t size) const;
};

}  // namespace regraft::impl::runtime
