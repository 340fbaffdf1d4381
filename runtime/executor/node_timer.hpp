// Measures how long each node of a graph keeps its device busy.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <vector>

namespace regraft::impl::runtime {

class NodeTimer {
 public:
  explicit NodeTimer(c10::Device device) : device_(device) {}

  /// By the nodes' numbers in their graph's order. Those that have not run are 0 or missing.
  const std::vector<double>& seconds() const { return seconds_; }

  /// The time in which a wait only blocks is the link's, and is not counted.
  void start(bool waits);
  void stop(std::size_t position);

 private:
  void synchronize() const;
  double now() const;

  c10::Device device_;
  bool waits_ = false;
  double started_ = 0;
  std::vector<double> seconds_;
};

}  // namespace regraft::impl::runtime
