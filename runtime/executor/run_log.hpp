// What the runs of one step have allocated, and where the host has spent its time in them.
#pragma once

#include <ATen/core/ivalue.h>

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace regraft::impl::runtime {

/// It keeps no tensor alive, and waits for no device. The programs must outlive it.
class RunLog {
 public:
  /// The number of a run, and that of a node in its graph's order.
  using Moment = std::pair<std::size_t, std::size_t>;

  struct Allocation {
    /// The name of the first value that had it.
    std::string_view value;
    std::size_t bytes = 0;
    Moment first;
    std::optional<Moment> last = {};
  };
  struct Seconds {
    double work = 0, wait = 0;
  };

  const std::vector<Allocation>& allocations() const { return allocations_; }
  /// By run and by node.
  const std::vector<std::vector<Seconds>>& seconds() const { return seconds_; }

  void begin_run();
  void spend(std::size_t position, Seconds seconds);

  /// Before each instruction.
  void reach(std::size_t position);
  /// A register has been given the value, or has let go of it.
  void hold(const c10::IValue& value, std::string_view name);
  void drop(const c10::IValue& value);
  /// Memory that only the current instruction has had.
  void add_scratch(std::size_t bytes, std::string_view name);

  /// The most bytes that were held at once, of those that have been freed by now. It ends the run.
  std::size_t transient_peak();

 private:
  struct Watch {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::size_t allocation = 0, registers = 0;
  };

  bool close_if_freed(const Watch& watch);

  Moment now_;
  std::vector<Allocation> allocations_;
  std::vector<std::vector<Seconds>> seconds_;
  boost::unordered_flat_map<const c10::StorageImpl*, Watch> live_;
  /// Those that no register holds any more, but perhaps a transfer or the caller.
  std::vector<const c10::StorageImpl*> dropped_;
};

}  // namespace regraft::impl::runtime
