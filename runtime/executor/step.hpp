// One step of a program, run a section at a time.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "executor/program.hpp"

namespace regraft::impl::runtime {

class Pass;

/// Several can be in flight, as micro-batches are, and take turns. Transfers go on meanwhile.
class Step {
 public:
  /// Both must outlive it.
  Step(const Program& program, CommContext& comm);
  ~Step();

  /// The name of the section that runs next. There is none after the last, or after an exception.
  std::optional<std::string> next() const;

  /// The first sections of forward and of backward take their inputs. Each gives its direction's
  /// outputs or gradients, with none for those that another section computes.
  Stack run(Stack inputs = {});

 private:
  const Program& program_;
  CommContext& comm_;
  std::size_t next_ = 0;
  std::unique_ptr<Pass> pass_;
  Stack saved_;
};

}  // namespace regraft::impl::runtime
