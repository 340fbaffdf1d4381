// What a step runs under, beyond its graphs and the options: sizes, measurements and agreements.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace regraft::impl {

/// Measurements of a machine. docs/planning.md describes the file.
struct Profile {
  /// Values for the options that describe the hardware.
  std::map<std::string, std::string> hardware;
  /// Seconds by signature.
  std::map<std::string, double, std::less<>> operators;
  /// The time of a step that passes outside its graphs.
  double outside_seconds = 0;
};

/// The figures of a whole step that all ranks plan its collectives with.
struct GlobalMemoryStats {
  /// The bytes that are not for the graphs' communication buffers to share.
  std::int64_t reserved = 0;
  /// The bytes of parameters, added up over the graphs.
  std::int64_t weights = 0;
  /// Seconds of compute for each byte that waits deliver.
  double pace = 0;
};

struct Conditions {
  /// The numbers that symbols stand for, and one for those that are not listed.
  std::map<std::string, std::int64_t> sizes;
  std::optional<std::int64_t> other_sizes;
  Profile profile;
  /// Whether every rank runs this very module, so that the global figures follow from it.
  bool whole_step = true;
  /// Otherwise, what the ranks have agreed on so far.
  std::optional<GlobalMemoryStats> global_stats;
  /// What `effort()` gives, from 0 to 1. Without it, rewriting finds the least that succeeds.
  std::optional<double> effort;
  /// The peak of a step whose graphs are not at hand.
  std::optional<std::int64_t> peak;
};

}  // namespace regraft::impl
