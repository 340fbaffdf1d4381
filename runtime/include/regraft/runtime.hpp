// Runs graphs on LibTorch. A program that calls it includes LibTorch's headers itself.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "regraft/graph.hpp"

#pragma GCC visibility push(default)
namespace c10 {
struct IValue;
}
#pragma GCC visibility pop

namespace regraft::impl::runtime {
struct CommContext;
class Program;
class Step;
}  // namespace regraft::impl::runtime

#pragma GCC visibility push(default)
namespace regraft {

/// This process's place among those that run a graph's collectives. One thread uses it at a time.
class Ranks {
 public:
  /// This process alone.
  Ranks();
  /// Those of the c10d process group that is registered under this name.
  static Ranks of_process_group(const std::string& name);
  /// Joins the others through NCCL, on a GPU of its own such as "cuda:0". `id` comes from `nccl_id`
  /// on one rank, and the program takes it to the others.
  static Ranks with_nccl(const std::string& id, int size, int rank, const std::string& device,
                         std::chrono::milliseconds timeout = std::chrono::minutes(10));
  static std::string nccl_id();

 private:
  friend class Program;
  friend class Step;
  std::shared_ptr<impl::runtime::CommContext> comm_;
};

/// A graph, prepared once. It never changes, so threads and steps in flight can share one. A fault
/// in a graph or in what it is given throws an `Error`, and one in an operator LibTorch's own.
class Program {
 public:
  using Values = std::vector<c10::IValue>;

  /// `device` stands for the graph's GPUs, or for the CPU in a graph that has none.
  explicit Program(const Graph& graph, const std::string& device = {});

  /// Takes the parameters and the inputs of forward in the graph's order, and gives the outputs.
  /// What backward needs goes to `saved`.
  Values forward(Values inputs, Values* saved = nullptr, const Ranks& ranks = {}) const;
  /// Also takes the inputs of backward, and gives the gradients in the order of the `grad` lines.
  /// Move the values in, and each is freed at its last use.
  Values backward(Values saved, Values inputs, const Ranks& ranks = {}) const;

 private:
  friend class Step;
  std::shared_ptr<const impl::runtime::Program> program_;
};

/// One step, run a section at a time: "forward", "backward", and those that `control.section`
/// starts in them. Several can take turns, as micro-batches do, in the same order on all ranks.
class Step {
 public:
  explicit Step(Program program, Ranks ranks = {});

  /// The name of the section that runs next. There is none after the last, or after an exception.
  std::optional<std::string> next() const;
  /// "forward" and "backward" take their inputs. A section gives the outputs or the gradients as
  /// `Program` does, with none for those that another section computes.
  Program::Values run(Program::Values inputs);

 private:
  Program program_;
  Ranks ranks_;
  std::shared_ptr<impl::runtime::Step> step_;
};

}  // namespace regraft
#pragma GCC visibility pop
