// Collectives straight on NCCL, for programs that have no process group of PyTorch's.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include "comm/transport.hpp"

namespace regraft::impl::runtime {

struct NcclGroup {
  /// From `nccl_unique_id` on one of its ranks. The program takes it to the others.
  std::string id;
  int size, rank;
};

std::string nccl_unique_id();

/// Joins the groups in the order of their names, as their other ranks must. Each rank needs a GPU
/// of its own. Operations go to the current stream. When one fails or outlasts the timeout, all the
/// groups are aborted and every later call throws.
std::map<std::string, std::shared_ptr<Transport>> nccl_transports(
    const std::map<std::string, NcclGroup>& groups, c10::Device device,
    std::chrono::milliseconds timeout);

}  // namespace regraft::impl::runtime
