#include "runtime/routine.hpp"

#include <ATen/core/jit_type.h>
#include <ATen/record_function.h>

#include <span>
#include <utility>

#include "ir/text.hpp"
#include "runtime/literals.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::runtime {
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

void execute(const Instruction& instruction, Context& context, Stack& stack) try {
  RECORD_USER_SCOPE(instruction.text.c_str());
  instruction.kernel(context, stack);
} catch (c10::Error& error) {
  error.add_context("while running " + instruction.text);
  throw;
} catch (const ArithmeticError& error) {
  throw Error({.message = concat(error.what(), " while running ", instruction.text)});
}

void step(const Instruction& instruction, Context& context, Stack& stack, Stack& registers) {
  if (!instruction.keeps_spares) context.collectives.spares().drop();
  for (const Operand& operand : instruction.operands) stack.push_back(load(operand, registers));
  execute(instruction, context, stack);
  if (instruction.variadic) flatten(stack);
  store(stack, instruction.results, registers, instruction.text);
  for (const Register finished : instruction.dead) registers[finished] = {};
}

void fill_with_zeros(const Operand& operand, Stack& registers) {
  if (operand.source && registers[*operand.source].isNone())
    registers[*operand.source] = make_zeros(operand.type);
  for (const Operand& item : operand.items) fill_with_zeros(item, registers);
}

/// Zeros stand in for what was not computed. The ranks are told of the failure afterwards.
void serve_peers(std::span<const Instruction> remaining, Context& context, Stack& registers) try {
  for (const Instruction& instruction : remaining) {
    if (instruction.collective) {
      Stack stack;
      for (const Operand& operand : instruction.operands) fill_with_zeros(operand, registers);
      step(instruction, context, stack, registers);
      context.collectives.wait_for_all();
    }
    for (const Register finished : instruction.dead) registers[finished] = {};
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
}

}  // namespace

Stack Routine::run(Context& context, Stack arguments, NodeTimer* timer) const {
  Stack file(registers);
  store(arguments, inputs, file, "the call");
  for (const Register unused : unread) file[unused] = {};
  Stack stack;
  for (auto next = instructions.begin(); next != instructions.end(); ++next) {
    try {
      if (timer != nullptr) timer->start(next->waits);
      step(*next, context, stack, file);
      if (timer != nullptr) timer->stop(next->position);
    } catch (...) {
      // If the transport itself failed, another message would only wait again.
      if (!next->collective && !next->waits)
        serve_peers({next + 1, instructions.end()}, context, file);
      throw;
    }
  }
  for (const Operand& output : outputs) stack.push_back(load(output, file));
  return stack;
}

}  // namespace regraft::runtime
