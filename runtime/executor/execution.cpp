#include "executor/execution.hpp"

#include <ATen/core/jit_type.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "ir/size.hpp"
#include "ir/text.hpp"
#include "ops/literals.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

c10::IValue load(const Operand& operand, const Stack& registers) {
  if (operand.source) return registers[*operand.source];
  if (operand.items.empty()) return operand.constant;
  c10::impl::GenericList items(c10::AnyType::get());
  for (const Operand& item : operand.items) items.push_back(load(item, registers));
  return items;
}

void flatten(Stack& stack) {
  Stack flat;
  for (c10::IValue& value : stack) {
    if (value.isList()) {
      flat.insert(flat.end(), value.toListRef().begin(), value.toListRef().end());
    } else {
      flat.push_back(std::move(value));
    }
  }
  stack = std::move(flat);
}

void store(Stack& values, const std::vector<Destination>& destinations, Stack& registers,
           std::string_view origin) {
  if (values.size() != destinations.size()) {
    throw Error({.message = concat(origin, " has ", counted(values.size(), "value"),
                                   ", but the graph declares ", destinations.size())});
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Destination& destination = destinations[i];
    if (const auto actual = mismatch(values[i], destination.type)) {
      throw Error({.message = concat("%", destination.name, " is ", *actual,
                                     ", but the graph declares ", to_string(destination.type))});
    }
    registers[destination.target] = std::move(values[i]);
  }
  values.clear();
}

void call(const Instruction& instruction, const Kernel& kernel, Context& context,
          Stack& stack) try {
  RECORD_USER_SCOPE(instruction.text.c_str());
  const c10::OptionalDeviceGuard current(context.guards > 0 ? std::nullopt : instruction.device);
  kernel(context, stack);
} catch (c10::Error& error) {
  error.add_context("while running " + instruction.text);
  throw;
} catch (const ArithmeticError& error) {
  throw Error({.message = concat(error.what(), " while running ", instruction.text)});
}

using Sizes = std::map<std::string, std::int64_t>;

/// The number that the inputs tell for a size, or else 0.
std::int64_t number_for(const Term& size, const Sizes& sizes) {
  const auto find = [&sizes](const std::string& text) {
    return sizes.contains(text) ? std::optional(sizes.at(text)) : std::nullopt;
  };
  const auto direct = find(to_string(size));
  return (direct ? direct : size_of(size).evaluate(find)).value_or(0);
}

/// Zeros for a tensor, and for an integer the size that its type says it is.
c10::IValue stand_in(const Term& type, const Sizes& sizes) {
  if (const auto* word = type.get<Word>(); word != nullptr && word->name == "int")
    return word->parameters.empty() ? 0 : number_for(word->parameters[0], sizes);
  if (!type.is<TensorType>()) return make_zeros(type);
  TensorType made = type.as<TensorType>();
  for (Term& size : made.shape) size = number_for(size, sizes);
  return make_zeros(made);
}

void fill_with_zeros(const Operand& operand, Stack& registers, const Sizes& sizes) {
  if (operand.source && registers[*operand.source].isNone())
    registers[*operand.source] = stand_in(operand.type, sizes);
  for (const Operand& item : operand.items) fill_with_zeros(item, registers, sizes);
}

bool are_present(const std::vector<Operand>& operands, const Stack& registers) {
  return std::ranges::all_of(operands, [&registers](const Operand& operand) {
    return !(operand.source && registers[*operand.source].isNone()) &&
           are_present(operand.items, registers);
  });
}

/// To the zeros that stand for an absent tangent.
void give_memory(c10::IValue& value, const Term& type) {
  if (!value.isTensor() || !value.toTensor()._is_zerotensor()) return;
  const at::Tensor& zeros = value.toTensor();
  value = at::empty_permuted(zeros.sizes(), memory_order(type), zeros.options()).zero_();
}

/// Bytes that are all ones are a NaN in every format.
void poison(const at::Tensor& tensor) {
  if (tensor.defined() && tensor.is_cpu() && tensor.has_storage() && tensor.storage().nbytes() > 0)
    std::memset(tensor.storage().mutable_data(), 0xff, tensor.storage().nbytes());
}

}  // namespace

Execution::Execution(const Routine& routine, Context& context, Streams& streams,
                     std::optional<Stack> arguments, const RunOptions& options)
    : routine_(routine),
      options_(options),
      context_(context),
      streams_(streams),
      registers_(routine.registers),
      transfers_(routine.transfers),
      failed_(!arguments) {
  if (!arguments) return;
  store(*arguments, routine.inputs, registers_, "the call");
  for (const Destination& input : routine.inputs) {
    if (!input.is_only_added || !options.regions.empty())
      give_memory(registers_[input.target], input.type);
  }
  if (RunLog* const log = options.log) {
    log->begin_run();
    for (const Destination& input : routine.inputs) log->hold(registers_[input.target], input.name);
  }
  for (const auto& [text, place] : routine.sizes) {
    const c10::IValue& input = registers_[routine.inputs[place.first].target];
    if (place.second && input.isTensor() && *place.second < input.toTensor().dim())
      sizes_[text] = input.toTensor().size(*place.second);
    if (input.isInt()) sizes_[text] = input.toInt();
  }
}

/// One that is given up in a pause may have transfers in flight, which use its buffers.
Execution::~Execution() {
  for (const StreamRole role : kRoles) {
    if (ended() || role == StreamRole::compute) continue;
    streams_.record(role);
    streams_.block(events_++);
  }
  streams_.finish();
}

Stack Execution::run(std::size_t sections) {
  const std::size_t first = std::exchange(section_, section_ + sections);
  hand_out_until(routine_.sections.at(section_ - 1).end);
  if (failure_) {
    section_ = routine_.sections.size();
    hand_out_until(routine_.steps.size());
    std::rethrow_exception(failure_);
  }
  Stack outputs;
  for (const auto& [operand, section] : routine_.outputs)
    outputs.push_back(first <= section && section < section_ ? load(operand, registers_)
                                                             : c10::IValue());
  return outputs;
}

void Execution::hand_out_until(std::size_t end) {
  NodeTimer* const timer = options_.timer;
  while (step_ < end) {
    const StreamStep& step = routine_.steps[step_++];
    const bool timed = timer != nullptr && step.node;
    const bool waits = step.kind == StreamStep::Kind::wait || step.kind == StreamStep::Kind::block;
    const auto start = std::chrono::steady_clock::now();
    if (timed) timer->start(waits);
    hand_out(step);
    if (timed) timer->stop(instruction(step).position);
    if (options_.log == nullptr || !step.node) continue;
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    options_.log->spend(instruction(step).position, waits ? RunLog::Seconds{.wait = spent.count()}
                                                          : RunLog::Seconds{.work = spent.count()});
  }
  streams_.finish();
}

/// The first error is the cause. Once the transport has failed, another message would only wait.
void Execution::attempt(bool communicates, const auto& work) try { work(); } catch (...) {
  const std::scoped_lock alone(mutex_);
  if (!failure_) failure_ = std::current_exception();
  failed_ = true;
  if (communicates) cut_off_ = true;
}

void Execution::hand_out(const StreamStep& step) {
  switch (step.kind) {
    case StreamStep::Kind::run:
      return streams_.launch(step.role, instruction(step).text.c_str(),
                             [this, &step] { reach(instruction(step)); });
    case StreamStep::Kind::send: return send(step.role, instruction(step));
    case StreamStep::Kind::record: ++events_; return streams_.record(step.role);
    case StreamStep::Kind::wait: return streams_.wait(step.role, step.event);
    case StreamStep::Kind::block: return streams_.block(step.event);
    case StreamStep::Kind::retire:
      return streams_.launch(step.role, nullptr, [this, &step] { retire(instruction(step)); });
    case StreamStep::Kind::drop:
    case StreamStep::Kind::free:
      return streams_.launch(step.role, nullptr, [this, &step] { let_go(step); });
  }
}

const Instruction& Execution::instruction(const StreamStep& step) const {
  return routine_.instructions[step.node.index];
}

void Execution::reach(const Instruction& instruction) {
  const std::size_t region = instruction.region.value_or(options_.regions.size());
  if (region >= options_.regions.size() || !options_.regions[region]) {
    execute(instruction, instruction.kernel);
  } else if (routine_.regions[region].position == instruction.position) {
    execute(routine_.regions[region], options_.regions[region]);
  }
}

/// After a failure, zeros stand in for what was not computed. The ranks are told afterwards.
void Execution::execute(const Instruction& instruction, const Kernel& kernel) {
  if (cut_off_) return;
  if (failed_ && !instruction.collective &&
      !(instruction.outlasts_failure && are_present(instruction.operands, registers_)))
    return;
  attempt(instruction.collective, [&] {
    if (!instruction.keeps_spares) context_.collectives.spares().drop();
    if (options_.log != nullptr) {
      options_.log->reach(instruction.position);
      context_.scratch_bytes = 0;
    }
    context_.on_gpu_streams = streams_.on_gpu();
    stack_.clear();
    for (const Operand& operand : instruction.operands) {
      if (failed_) fill_with_zeros(operand, registers_, sizes_);
      stack_.push_back(load(operand, registers_));
    }
    for (const Register spent : instruction.spent) {
      const c10::IValue value = std::exchange(registers_[spent], {});
      if (options_.log != nullptr) options_.log->drop(value);
    }
    call(instruction, kernel, context_, stack_);
    if (instruction.variadic) flatten(stack_);
    store(stack_, instruction.results, registers_, instruction.text);
    for (const Destination& result : instruction.results)
      if (instruction.kernel && options_.cleared.contains(result.name) &&
          registers_[result.target].toTensor().defined())
        registers_[result.target].toTensor().zero_();
    if (options_.log != nullptr) log_results(instruction, *options_.log);
    if (!instruction.transfer) return;
    const std::scoped_lock alone(mutex_);
    transfers_[*instruction.transfer] = std::exchange(context_.prepared, {});
  });
}

/// A kernel's scratch and a transfer's own buffers count as its first result's.
void Execution::log_results(const Instruction& instruction, RunLog& log) const {
  for (const Destination& result : instruction.results)
    log.hold(registers_[result.target], result.name);
  if (instruction.results.empty()) return;
  log.add_scratch(context_.scratch_bytes.value_or(0), instruction.results[0].name);
  if (!instruction.transfer) return;
  for (const at::Tensor& buffer : context_.prepared.staging) {
    log.hold(buffer, instruction.results[0].name);
    log.drop(buffer);
  }
}

/// One that has started must end whatever fails, or it would be taken for one of the next step.
void Execution::send(StreamRole role, const Instruction& instruction) {
  const auto end = std::make_shared<Completion>();
  streams_.launch(role, instruction.text.c_str(), [this, &instruction, end] {
    attempt(instruction.collective, [&] {
      std::unique_lock alone(mutex_);
      const std::optional<Transfer> transfer = transfers_[*instruction.transfer];
      alone.unlock();
      if (cut_off_ || (failed_ && !transfer)) return;
      TORCH_CHECK(transfer, "a stream came too early to ", instruction.text);
      *end = transfer->start();
    });
  });
  streams_.complete(role, instruction.text.c_str(), [this, &instruction, end] {
    if (*end) attempt(instruction.collective, std::exchange(*end, nullptr));
  });
}

void Execution::retire(const Instruction& instruction) {
  std::unique_lock alone(mutex_);
  const auto transfer = std::exchange(transfers_[*instruction.transfer], std::nullopt);
  alone.unlock();
  if (!transfer) return;
  for (const at::Tensor& buffer : transfer->staging) {
    if (streams_.poisons()) poison(buffer);
    context_.collectives.spares().offer(buffer);
  }
}

void Execution::let_go(const StreamStep& step) {
  const c10::IValue value = std::exchange(registers_[step.value.index], {});
  if (options_.log != nullptr) options_.log->drop(value);
  if (step.kind != StreamStep::Kind::free || !value.isTensor()) return;
  if (streams_.poisons()) poison(value.toTensor());
  if (step.node && instruction(step).keeps_spares && value.toTensor().defined())
    context_.collectives.spares().offer(value.toTensor());
}

}  // namespace regraft::impl::runtime
