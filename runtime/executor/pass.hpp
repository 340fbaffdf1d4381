// A forward or a backward pass: an execution with its own streams and context.
#pragma once

#include <memory>
#include <optional>

#include "executor/execution.hpp"

namespace regraft::impl::runtime {

class Pass {
 public:
  /// Without inputs it runs nothing but the collectives.
  Pass(const Routine& routine, std::optional<Stack> inputs, CommContext& comm,
       RunOptions options = {});

  /// Runs so many sections, or all that are left, and gives their outputs.
  Stack run(std::optional<std::size_t> sections = {});
  bool ended() const { return execution_.ended(); }

 private:
  RunOptions options_;
  Context context_;
  std::unique_ptr<Streams> streams_;
  Execution execution_;
};

}  // namespace regraft::impl::runtime
