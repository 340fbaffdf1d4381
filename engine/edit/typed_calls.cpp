#include "edit/typed_calls.hpp"

#include <algorithm>
#include <bit>

namespace regraft::impl {

bool TypedCalls::select(const Operator& op, std::span<const Term> arguments) {
  call_.assign(1, op.id);
  const auto add = [&](const auto& self, const Term& argument) -> bool {
    const auto note = [this](std::int64_t form, std::int64_t content) {
      call_.push_back(form);
      call_.push_back(content);
      return true;
    };
    if (const auto* value = argument.get<ValueId>()) {
      // Types are interned, so an address stands for one. Which arguments are the same counts too.
      return note(-1 - (std::ranges::find(arguments, argument) - arguments.begin()),
                  std::bit_cast<std::int64_t>(&graph_.type(*value)));
    }
    if (const auto* whole = argument.get<std::int64_t>()) return note(0, *whole);
    if (const auto* real = argument.get<double>())
      return note(1, std::bit_cast<std::int64_t>(*real));
    if (const auto* flag = argument.get<bool>()) return note(2, *flag ? 1 : 0);
    if (argument.is<None>()) return note(3, 0);
    const auto* items = argument.get<List>();
    return items != nullptr && note(4, std::ssize(*items)) &&
           std::ranges::all_of(*items, [&](const Term& item) { return self(self, item); });
  };
  return std::ranges::all_of(arguments, [&](const Term& argument) { return add(add, argument); });
}

void TypedCalls::remember(NodeId node) {
  List& types = types_[call_];
  for (const ValueId result : graph_.results(node)) types.push_back(graph_.type(result));
}

}  // namespace regraft::impl
