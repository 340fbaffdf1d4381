// Rewrites a linear layer's step, and trains it on LibTorch with no Python.
//
//   run_graph ../linear.graph
#include <ATen/core/ivalue.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <iostream>
#include <regraft/regraft.hpp>
#include <regraft/runtime.hpp>

int main(int count, char** words) try {
  if (count != 2) throw regraft::Error({.message = "usage: run_graph GRAPH"});
  const regraft::RuleSet rules(
      {.sets = {"simplify", "zero3"}, .options = {{"world", "1"}, {"min_shard_bytes", "0"}}});
  const regraft::Rewritten result = rules.rewrite(rules.read(words[1]));
  for (const auto& [rule, times] : result.fired) std::cout << rule << " fired " << times << "\n";

  const regraft::Program program(result.graph);
  const at::Tensor weight = at::zeros({64, 32}), x = at::eye(32), target = at::ones({32, 64});
  for (int step = 0; step < 3; ++step) {
    regraft::Program::Values saved;
    const at::Tensor miss = program.forward({weight, x}, &saved)[0].toTensor().sub(target);
    weight.sub_(program.backward(std::move(saved), {miss}).back().toTensor(), 0.5);
    std::cout << "loss " << miss.square().mean().item<double>() << "\n";
  }

  // Two micro-batches take turns, a section at a time.
  std::array batches{regraft::Step(program), regraft::Step(program)};
  for (regraft::Step& batch : batches) batch.run({weight, x});
  for (regraft::Step& batch : batches) {
    std::cout << "section " << batch.next().value_or("") << " gives the norm ";
    std::cout << batch.run({target}).back().toTensor().norm().item<double>() << "\n";
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
