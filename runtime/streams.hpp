// Where work runs, and in what order.
//
// A lane is a queue of work that runs in order, and lanes run independently unless an event ties
// them. The executor states every dependency between lanes, whatever the implementation needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace regraft::runtime {

/// `compute` is the caller's own stream, on which operators run directly.
enum class Lane : std::uint8_t { compute, gather, reduce };

/// A point on a lane. It means something only to the `Streams` that recorded it.
struct Event {
  std::size_t index = 0;
};

class Streams {
 public:
  virtual ~Streams() = default;

  /// Runs the task after all that was launched on the lane before. The task owns what it touches.
  virtual void launch(Lane lane, std::function<void()> task) = 0;
  /// Marks all that was launched on the lane so far.
  virtual Event record(Lane lane) = 0;
  /// Holds back the lane's later work until the event is reached.
  virtual void wait(Lane lane, Event event) = 0;
};

/// Runs every task at once on the calling thread, which satisfies every event. Collectives still
/// overlap with compute, because a task only starts them on the process group's own threads.
class InlineStreams final : public Streams {
 public:
  void launch(Lane /*lane*/, std::function<void()> task) override { task(); }
  Event record(Lane /*lane*/) override { return {}; }
  void wait(Lane /*lane*/, Event /*event*/) override {}
};

}  // namespace regraft::runtime
