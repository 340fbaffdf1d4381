// One rank's part in a job: all that outlives the run of a graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "runtime/transport.hpp"

namespace regraft::runtime {

struct Endpoint {
  /// By the names that collectives give as their `group`.
  std::map<std::string, std::shared_ptr<Transport>> groups;
  /// By parameter: what comm.all_gather_once has gathered, and what comm.defer has added up.
  std::map<std::string, at::Tensor> gathered = {}, deferred = {};
  /// If set, the lanes of a graph that uses no GPU are threads, with this seed.
  std::optional<std::uint64_t> thread_seed = {};
};

}  // namespace regraft::runtime
