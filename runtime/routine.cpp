#include "runtime/routine.hpp"

#include <ATen/core/jit_type.h>
#include <ATen/record_function.h>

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

}  // namespace

Stack Routine::run(Context& context, Stack arguments, NodeTimer* timer) const {
  Stack file(registers);
  store(arguments, inputs, file, "the call");
  for (const Register unused : unread) file[unused] = {};
  Stack stack;
  for (const Instruction& instruction : instructions) {
    if (timer != nullptr) timer->start(instruction.waits);
    if (!instruction.keeps_spares) context.collectives.spares().drop();
    for (const Operand& operand : instruction.operands) stack.push_back(load(operand, file));
    execute(instruction, context, stack);
    if (instruction.variadic) flatten(stack);
    store(stack, instruction.results, file, instruction.text);
    for (const Register finished : instruction.dead) file[finished] = {};
    if (timer != nullptr) timer->stop(instruction.position);
  }
  for (const Operand& output : outputs) stack.push_back(load(output, file));
  return stack;
}

}  // namespace regraft::runtime
