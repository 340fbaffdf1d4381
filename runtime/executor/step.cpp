#include "executor/step.hpp"

#include <iterator>
#include <ranges>
#include <utility>

#include "executor/pass.hpp"
#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {

Step::Step(const Program& program, CommContext& comm) : program_(program), comm_(comm) {}
Step::~Step() = default;

std::optional<std::string> Step::next() const {
  if (next_ == program_.sections().size()) return std::nullopt;
  return program_.sections()[next_];
}

Stack Step::run(Stack inputs) {
  const std::optional<std::string> name = next();
  if (!name) throw Error({.message = "the step has no section left to run"});
  if (pass_ && !inputs.empty())
    throw Error({.message = concat("the section '", *name, "' takes no inputs")});
  const std::size_t section = std::exchange(next_, program_.sections().size());
  const bool backward = section >= program_.routine(false).sections.size();
  std::unique_ptr<Pass> pass = std::move(pass_);
  if (!pass) {
    std::ranges::move(inputs, std::back_inserter(saved_));
    pass = std::make_unique<Pass>(program_.routine(backward), std::exchange(saved_, {}), comm_);
  }
  Stack outputs = pass->run(1);
  if (!backward) {
    saved_.resize(program_.saved().size());
    for (c10::IValue& saved : saved_ | std::views::reverse) {
      if (!outputs.back().isNone()) saved = std::move(outputs.back());
      outputs.pop_back();
    }
  }
  if (!pass->ended()) pass_ = std::move(pass);
  next_ = section + 1;
  return outputs;
}

}  // namespace regraft::impl::runtime
