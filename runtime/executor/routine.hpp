// A stream program, ready to run: its nodes as instructions over registers, one for each value.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "executor/node_timer.hpp"
#include "executor/run_log.hpp"
#include "ir/term.hpp"
#include "ops/kernel.hpp"
#include "streams/stream_program.hpp"

namespace regraft::impl::runtime {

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
  /// For an input: zeros need no memory, as it is only added to other values.
  bool is_only_added = false;
};

struct Instruction {
  Kernel kernel;
  std::vector<Operand> operands = {};
  std::vector<Destination> results = {};
  /// The registers that are emptied before the kernel runs, so that it may reuse their memory.
  std::vector<Register> spent = {};
  /// Lists among the kernel's results stand for their items.
  bool variadic = false;
  /// It allocates only through the spare buffers, if at all, so they may outlast it.
  bool keeps_spares = false;
  bool collective = false;
  /// It only hands on a value or computes a size, which a collective may need after a failure.
  bool outlasts_failure = false;
  /// The number of the transfer that it prepares.
  std::optional<std::size_t> transfer = {};
  /// The GPU of its tensors, which is current while it runs unless a device guard names another.
  std::optional<c10::Device> device = {};
  /// The node's number in its graph's order.
  std::size_t position = 0;
  /// The node's line, for errors and for profilers.
  std::string text = {};
  /// The number of the section that it lies in.
  std::size_t section = 0;
  /// The number of the region that it lies in.
  std::optional<std::size_t> region = {};
};

/// A run of compute between collectives and copies, for which a run can be given a kernel.
struct RegionOutline {
  /// Of its nodes, in the graph's order.
  std::vector<std::size_t> places;
  /// The names of the values that the kernel takes and gives.
  std::vector<std::string> inputs, outputs;
};

/// What one run may differ in.
struct RunOptions {
  /// Measures each instruction.
  NodeTimer* timer = nullptr;
  /// The values that are set to zero as soon as they are computed. A region's kernel clears its
  /// own.
  std::set<std::string> cleared = {};
  /// By region, what runs in the place of its instructions, if anything.
  std::vector<Kernel> regions = {};
  RunLog* log = nullptr;
};

/// It has the steps from the end of the section before.
struct Section {
  std::string name;
  std::size_t end = 0;
};

struct Output {
  Operand operand;
  /// The number of the section that computes it.
  std::size_t section = 0;
};

struct Routine {
  std::size_t registers = 0, transfers = 0;
  std::vector<Destination> inputs;
  /// By its text, the position of an input that tells a symbolic size, and a tensor's dimension.
  std::map<std::string, std::pair<std::size_t, std::optional<std::int64_t>>> sizes;
  std::vector<StreamStep> steps;
  /// By node.
  std::vector<Instruction> instructions;
  /// By region, the call of its kernel, at the position of its first node.
  std::vector<Instruction> regions;
  std::vector<RegionOutline> outlines;
  std::vector<Output> outputs;
  /// The GPUs that its instructions use.
  std::vector<c10::Device> devices;
  /// The first has the name of the direction.
  std::vector<Section> sections;
};

}  // namespace regraft::impl::runtime
