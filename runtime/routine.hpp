// One phase of a graph as a list of instructions over registers, one register for each value.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "ir/term.hpp"
#include "runtime/kernel.hpp"
#include "runtime/node_timer.hpp"

namespace regraft::runtime {

using Register = std::size_t;

/// A register, a list with registers in it, or else a constant.
struct Operand {
  std::optional<Register> source = {};
  std::vector<Operand> items = {};
  c10::IValue constant = {};
  /// The register's.
  Term type = {};
};

struct Destination {
  Register target;
  std::string name;
  /// The type to check the value against, or none.
  Term type;
};

struct Instruction {
  Kernel kernel;
  std::vector<Operand> operands = {};
  std::vector<Destination> results = {};
  /// Lists among the kernel's results stand for their items.
  bool variadic = false;
  /// The registers that nothing reads afterwards.
  std::vector<Register> dead = {};
  /// It allocates only through the spare buffers, if at all, so they may outlast it.
  bool keeps_spares = false;
  bool waits = false;
  bool collective = false;
  /// The node's number in its graph's order.
  std::size_t position = 0;
  /// The node's line, for errors and for PyTorch's profiler.
  std::string text = {};
};

struct Routine {
  std::size_t registers = 0;
  std::vector<Destination> inputs;
  /// The inputs that nothing reads.
  std::vector<Register> unread;
  std::vector<Instruction> instructions;
  std::vector<Operand> outputs;

  /// With a timer, it measures each instruction. After an exception it still runs the remaining
  /// collectives, so that no other rank waits for this one for ever.
  Stack run(Context& context, Stack arguments, NodeTimer* timer = nullptr) const;
};

}  // namespace regraft::runtime
