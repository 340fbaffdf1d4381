// What a stream program runs on. One object serves one run of one program.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "streams/stream_role.hpp"

namespace regraft::impl::runtime {

/// It must not throw.
using Task = std::function<void()>;

class Streams {
 public:
  virtual ~Streams() = default;

  /// Runs the task after all that the stream was given before. `label` is for a profiler. Tasks of
  /// the collectives' streams start in the order of these calls, as ranks must agree on that.
  virtual void launch(StreamRole role, const char* label, Task task) = 0;
  /// The same for a task that blocks until a transfer ends. It may be put off until a wait needs
  /// it.
  virtual void complete(StreamRole role, const char* label, Task task) {
    launch(role, label, std::move(task));
  }
  /// Marks all that the stream was given so far. Events are numbered from 0 as they are recorded.
  virtual void record(StreamRole role) = 0;
  /// Holds back the stream's later work until the event is reached.
  virtual void wait(StreamRole role, std::size_t event) = 0;
  /// Returns when the event is reached.
  virtual void block(std::size_t event) = 0;
  /// Returns when no task is left to call. A device may still be at work.
  virtual void finish() {}
  virtual bool on_gpu() const { return false; }
  /// Whether freed buffers should be filled with NaN.
  virtual bool poisons() const { return false; }
};

/// All on the calling thread. Collectives still overlap with compute, on the transport's threads.
std::unique_ptr<Streams> inline_streams();

/// The compute stream is the caller's current stream of the GPU, and the others are streams of
/// ours.
std::unique_ptr<Streams> cuda_streams(c10::Device device);

/// A CPU thread for each stream. With a seed other than 0 it holds streams back and poisons, so
/// that a missing event shows.
std::unique_ptr<Streams> thread_streams(std::uint64_t seed);

}  // namespace regraft::impl::runtime
